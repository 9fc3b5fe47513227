"""From a folder to a description: choosing the reader, the splits and the task."""

import gc
import os
import posixpath
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from swin_mm.data.accounting import excess_loss, name_unused_files
from swin_mm.data.folder import OURS, Folder, stem, words
from swin_mm.data.formats import coco, labelme, mask_folders, yolo
from swin_mm.data.hold_out import Halves, SplitRecord, hold_out, hold_out_by_name, hold_out_region
from swin_mm.data.info import EVERY_CLASS, IGNORE, DatasetInfo, Instance, Sample
from swin_mm.data.options import ReadOptions
from swin_mm.data.splits import SPLIT_WORDS, SPLITS
from swin_mm.errors import UserError, some

TASKS = ("instance", "box", "semantic")
_STRAY_BOXES = 0.1  # up to this share of objects may lack a mask without a flag
_ANNOTATION_WORDS = {"annotation", "annotations", "instances", "result", "coco", *SPLIT_WORDS}

# All that was read before checkpoints held a `SplitRecord`.
_FIRST_SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".json"


@dataclass
class _Reading:
    """A folder with the splits that it names itself."""

    description: DatasetInfo
    options: ReadOptions
    excess_loss: str | None

    @property
    def lacks_validation(self) -> bool:
        return "train" in self.description.splits and "val" not in self.description.splits

    @cached_property
    def held_out(self) -> tuple[Halves, list[str]]:
        samples, notes = self.description.splits["train"], list[str]()
        train, val = hold_out(samples, notes.append)
        if train is val and (halves := hold_out_region(self.description)):
            size = f"{halves[1][0].width}×{halves[1][0].height}"
            return halves, [f"There is one labelled image, so its last {size} pixels are held out."]
        notes.insert(
            0,
            f"There is no validation split, so {len(val):,} of the {len(samples):,} training "
            "images are held out, the same ones each time."
            if train is not val
            else "Too few images have labels to hold any out: scores are on the training images.",
        )
        return (train, val), notes


# The last folder read, kept for as long as its files stay as they are.
_cache: dict[Any, _Reading] = {}


def read_dataset(
    root: str | os.PathLike[str],
    task: str | None = None,
    record: SplitRecord | None = None,
    **options: Any,
) -> DatasetInfo:
    """Describe the dataset in a folder, for a model of the given task or as its labels allow.

    `options` are the fields of `ReadOptions`. The result is "box" where "instance" was asked of
    data that has no masks. A run's `record` stands in for a validation split that the folder lacks.
    """
    reading = _reading(root, task, options)
    splits, problems = reading.description.splits, reading.description.problems
    paths = (sample.path for samples in splits.values() for sample in samples)
    if reading.excess_loss and not (record and record.is_within(paths)):  # then the run lost none
        raise UserError(reading.excess_loss)
    if reading.lacks_validation:
        if record and not any(record.is_split_by_region(one.path) for one in splits["train"]):
            halves, notes = record.divide(splits["train"]), list[str]()
        else:
            halves, notes = reading.held_out
        splits, problems = splits | dict(zip(SPLITS, halves, strict=False)), problems + notes
    splits = {split: splits[split] for split in SPLITS if splits.get(split)}
    description = replace(reading.description, splits=splits, problems=problems)
    return _for_task(description, task, reading.options.box_only)


def record_by_name(root: str | os.PathLike[str], task: str, **options: Any) -> SplitRecord:
    """The record of a run that kept none, made from its data by the rules that it followed."""
    reading = _reading(root, task, options)
    splits = {
        split: [sample for sample in own if sample.path.name.lower().endswith(_FIRST_SUFFIXES)]
        for split, own in reading.description.splits.items()
    }
    if reading.lacks_validation and splits["train"]:
        splits["train"], splits["val"] = hold_out_by_name(splits["train"])
    return SplitRecord.of({name: [s.path for s in splits.get(name, ())] for name in SPLITS[:2]})


def _reading(root: str | os.PathLike[str], task: str | None, options: dict[str, Any]) -> _Reading:
    if task not in (None, *TASKS):
        raise UserError(f"The task is {', '.join(TASKS)} or None, not {task!r}.")
    folder = Folder(Path(os.path.abspath(os.path.expanduser(root))), ReadOptions.parse(options))
    key = folder.root, folder.options, task == "semantic", hash(frozenset(folder.stamps.items()))
    if key not in _cache:
        _cache.clear()
        was_collecting = gc.isenabled()
        gc.disable()  # millions of new objects and no cycles: collecting would double the time
        try:
            description = _read(folder, prefer_masks=task == "semantic")
        finally:
            if was_collecting:
                gc.enable()
        _cache[key] = _Reading(description, folder.options, excess_loss(folder, description))
    return _cache[key]


def _read(folder: Folder, prefer_masks: bool) -> DatasetInfo:
    readers = _readers(folder, prefer_masks)
    if wanted := folder.options.format:
        if wanted not in readers:
            found = ", ".join(readers) or "none"
            raise UserError(f"{folder.root} has no labels for --format {wanted} (found: {found}).")
    elif not readers:
        raise _nothing_found(folder)
    else:
        choices = ["masks"] if "masks" in readers else list(readers)
        if len(choices) > 1:
            flags = " or ".join(f"--format {name}" for name in choices)
            raise UserError(f"{folder.root} holds labels in more than one format. Pass {flags}.")
        wanted = choices[0]
        folder.report_each("Other formats here, not read (see --format)", readers.keys() - {wanted})

    description = readers[wanted]()
    splits = description.splits
    for split in [split for split, samples in splits.items() if not samples]:
        if split == "train" or (split == "val" and folder.lost):
            raise UserError(f"No {split} image can be used. {' '.join(folder.problems)}".strip())
        del splits[split]
    name_unused_files(folder)
    description.problems = folder.problems
    if "" in description.classes:
        raise UserError("A class has an empty name. Name it in the annotation files.")
    if repeated := [name for name, n in Counter(description.classes).items() if n > 1]:
        raise UserError(f"More than one class is called {some(repeated)}. Rename them.")
    return description


def _readers(folder: Folder, prefer_masks: bool) -> dict[str, Callable[[], DatasetInfo]]:
    """A reader for each format in the folder; for masks, only where they would be chosen."""
    readers: dict[str, Callable[[], DatasetInfo]] = {}
    if folder.options.format in (None, "coco", "labelme"):
        coco_files, labelme_files = _json_files(folder)
        if coco_files:
            readers["coco"] = partial(coco.read_coco, folder, coco_files)
        if labelme_files:
            readers["labelme"] = partial(labelme.read_labelme, folder, labelme_files)
    if label_files := yolo.find_label_files(folder):
        readers["yolo"] = partial(yolo.read_yolo, folder, label_files)
    wants_masks = prefer_masks or not readers or folder.options.format == "masks"
    if wants_masks and (pairs := mask_folders.find_pairs(folder)):
        readers["masks"] = partial(mask_folders.read_masks, folder, pairs)
    return readers


def _json_files(folder: Folder) -> tuple[dict[str, Any], dict[str, Any]]:
    coco_files, labelme_files = {}, {}
    names = folder.selected(folder.having(".json"))
    for name in names:
        if coco.is_other_task(name, names):
            continue
        try:
            content = folder.json(name, object_hook=coco.compact)
        except UserError as error:
            # Carrying on without a whole annotation file would change the splits.
            if stem(name) not in folder.by_stem and _ANNOTATION_WORDS.intersection(words(name)):
                raise
            folder.leave_unreadable(name, error, labelled=stem(name) in folder.by_stem)
            continue
        if coco.is_coco(content):
            coco_files[name] = content
        elif labelme.is_labelme(content):
            labelme_files[name] = content
        elif stem(name) in SPLIT_WORDS or stem(name).startswith(("instances", "_annotations")):
            folder.report('JSON files with no "images" and "annotations", not read', name)
    return coco_files, labelme_files


def _nothing_found(folder: Folder) -> UserError:
    hint = (
        "Labels can be COCO JSON, LabelMe JSON, YOLO text files, or masks named like their images "
        "in a folder called masks, labels or annotations."
    )
    if folder.options.annotations:
        hint = f"No label file matches --annotations {folder.options.annotations}."
    elif not folder.images and (archives := folder.having(".zip", ".tar", ".gz", ".7z", ".rar")):
        hint = f"Unpack {posixpath.basename(archives[0])} first."
    elif folder.having(".xml"):
        hint = "XML annotations are not read: export COCO JSON or YOLO instead."
    if OURS in folder.reports:
        hint = "To train on masks that began as our predictions, pass --annotations FOLDER."
    count = len(set(folder.images) - folder.accounted)
    found = f"{folder.root} has {count:,} images and no labels for them."
    return UserError(" ".join([found, hint, *folder.problems]))


def _for_task(read: DatasetInfo, task: str | None, box_only: str | None) -> DatasetInfo:
    """A view of what was read, which stays as it is for the next caller."""
    description = replace(read, problems=list(read.problems))
    if read.coding:
        if task not in (None, "semantic"):
            raise UserError(
                f"{read.root} has class masks, which do not tell objects apart. "
                "Train a upernet model, or pass --mask-values objects if each value is one object."
            )
        return description

    if box_only == "fill":
        _edit(description, lambda i: i if i.mask else replace(i, mask=i.region))
    samples = [sample for samples in description.splits.values() for sample in samples]
    total = sum(not instance.crowd for sample in samples for instance in sample.instances)
    lacking = [(s.path, i) for s in samples for i in s.instances if not (i.mask or i.crowd)]
    places = some([description.name(path) for path in [*dict(lacking)][:10]])
    boxed = sum(instance.mask is None for _, instance in lacking)
    is_mixed = _STRAY_BOXES * total < boxed and len(lacking) < total and not box_only
    has_masks = len(lacking) < total and box_only != "boxes"

    if task in ("instance", "semantic") and is_mixed:
        raise UserError(
            f"{boxed:,} of {total:,} objects have a box but no mask, as in {places}. "
            "Pass --box-only ignore to leave them out, --box-only fill to use their boxes as "
            "masks, or --box-only boxes to train a detector on boxes alone."
        )
    if task == "semantic" and total and not has_masks:
        raise UserError(
            "The objects have boxes but no masks. Train a detector, or pass --box-only fill to "
            "use the boxes as masks."
        )
    if task == "semantic":
        _add_background(description)
    description.task = task if task in ("box", "semantic") else "box"
    if task in (None, "instance") and has_masks and not is_mixed:
        description.task = "instance"
    if task == "instance" and total and not has_masks:
        description.problems.append("The objects have no masks, so only boxes are trained.")
    elif lacking and has_masks and task != "box":
        outcome = "see --box-only" if is_mixed else "ignored where masks are trained or scored"
        description.problems.append(f"Objects with no mask, {outcome} ({len(lacking):,}): {places}")
    return description


def _add_background(description: DatasetInfo) -> None:
    """Give a class to the pixels outside every object."""
    if "background" not in description.classes:
        ids = description.class_ids
        is_free = min(ids, default=1) > 0 and IGNORE not in ids
        description.class_ids = [0, *ids] if is_free else list(range(len(ids) + 1))
        description.classes = ["background", *description.classes]
        if description.positions:
            description.positions = description.class_ids
        _edit(description, lambda i: i if i.label == EVERY_CLASS else replace(i, label=i.label + 1))
    if len(description.classes) > IGNORE:
        raise UserError(f"Semantic segmentation takes at most {IGNORE} classes. Merge some.")


def _edit(description: DatasetInfo, change: Callable[[Instance], Instance]) -> None:
    def edited(sample: Sample) -> Sample:
        return replace(sample, instances=list(map(change, sample.instances)))

    description.splits = {name: list(map(edited, own)) for name, own in description.splits.items()}
