"""From a folder to a description: choosing the reader, the splits and the task."""

import gc
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

from swin_mm.data.accounting import excess_loss, name_unused_files
from swin_mm.data.folder import LABELS_RECORD, OURS, Folder, stem, words
from swin_mm.data.formats import coco, labelme, mask_folders, voc, yolo
from swin_mm.data.formats.mask_globs import propose_globs
from swin_mm.data.hold_out import (
    Halves,
    SplitRecord,
    hold_out,
    hold_out_by_name,
    hold_out_region,
)
from swin_mm.data.info import EVERY_CLASS, IGNORE, DatasetInfo, Instance, Sample
from swin_mm.data.merging import kept_apart, merge, without_repeats
from swin_mm.data.options import ReadOptions
from swin_mm.data.predicted import mark_predicted
from swin_mm.data.splits import SPLIT_WORDS, SPLITS
from swin_mm.errors import UserError, some

TASKS = ("instance", "box", "semantic")
_STRAY_BOXES = 0.1  # up to this share of objects may lack a mask without a flag
_ANNOTATION_WORDS = {"annotation", "annotations", "instances", "result", "coco", *SPLIT_WORDS}

# All that was read before checkpoints held a `SplitRecord`.
_FIRST_SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".json"


type Place = str | os.PathLike[str]
type Places = Place | Sequence[Place]


@dataclass
class _Reading:
    """A folder with the splits that it names itself."""

    key: Any  # its options, and the state of its files
    description: DatasetInfo
    options: ReadOptions
    excess_loss: str | None
    _held_out: dict[int, tuple[Halves, list[str]]] = field(default_factory=dict)

    def split(self, record: SplitRecord | None) -> tuple[DatasetInfo, list[Sample]]:
        """The description with a validation split, and the samples that we held out for it."""
        read, bars = self.description, (record or SplitRecord()).bars
        if self.excess_loss and not (record and record.is_within(s.path for s in read.samples)):
            raise UserError(self.excess_loss)  # or else the run lost none
        splits, notes, held = dict(read.splits), list[str](), list[Sample]()
        for split in splits.keys() & {"val", "test"}:
            barred = [sample for sample in splits[split] if bars(sample)]
            splits[split] = [sample for sample in splits[split] if not bars(sample)]
            splits["train"] = [*splits.get("train", ()), *barred]
            if seen := [read.name(one.path) for one in barred if not one.is_predicted]:
                notes += [f"Images of {split} that the earlier run trained on train: {some(seen)}"]
        if (train := splits.get("train")) and not splits.get("val"):
            is_cut = record and any(record.is_split_by_region(one.path) for one in train)
            if record and record.is_settled and not is_cut:
                splits["train"], held = record.divide(train)
            else:
                earlier = record if record and not is_cut else SplitRecord()
                (splits["train"], held), more = self._hold_out(train, earlier)
                notes += more
            splits["val"] = held
        splits = {split: splits[split] for split in SPLITS if splits.get(split)}
        return replace(read, splits=splits, problems=read.problems + notes), held

    def _hold_out(self, samples: list[Sample], record: SplitRecord) -> tuple[Halves, list[str]]:
        if (key := hash(tuple(record.splits.items()))) in self._held_out:
            return self._held_out[key]
        train, val = hold_out(samples, (notes := list[str]()).append, record)
        if train is val and (halves := hold_out_region(self.description)):
            train, val = halves
            size = f"{val[0].width}×{val[0].height}"
            notes = [f"There is one labelled image, so its last {size} pixels are held out."]
        elif train is val:
            notes = [
                "Too few images have labels to hold any out: scores are on the training images."
            ]
        elif val:
            share = f"{len(val):,} of the {len(samples):,} training images"
            said = (
                f"There is no validation split, so {share} are held out, the same ones each time."
            )
            notes.insert(0, said)
        return self._held_out.setdefault(key, ((train, val), notes))


# The folders last read, each kept for as long as its files stay as they are.
_cache: dict[Path, _Reading] = {}


def folders_of(places: Places) -> list[Path]:
    several = [places] if isinstance(places, str | os.PathLike) else places
    folders = list(dict.fromkeys(Path(os.path.abspath(os.path.expanduser(p))) for p in several))
    for outer, inner in permutations(folders, 2):
        if outer in inner.parents and not (inner / LABELS_RECORD).exists():
            raise UserError(f"{inner} lies inside {outer}. Give --data only one of them.")
    if not folders:
        raise UserError("Give --data at least one folder.")
    return folders


def read_dataset(
    root: Places, task: str | None = None, record: SplitRecord | None = None, **options: Any
) -> DatasetInfo:
    """Describe the dataset in one or more folders, for a model of a task or as its labels allow.

    `options` are the fields of `ReadOptions`. The result is "box" where "instance" was asked of
    data that has no masks. A run's `record` stands in for a validation split that a folder lacks.
    """
    folders = folders_of(root)
    for other in _cache.keys() - folders:
        del _cache[other]
    readings = [_reading(folder, task, options) for folder in folders]
    parts, held = zip(*(reading.split(record) for reading in readings), strict=True)
    box_only = readings[0].options.box_only
    if len(parts) == 1:
        return _for_task(parts[0], task, box_only)
    if not (record and record.is_settled):
        parts = kept_apart(parts, held, hash(tuple(reading.key for reading in readings)))
    parts = without_repeats(parts)
    if task == "semantic" or any(part.has_class_masks for part in parts):
        return merge([_for_task(part, task or "semantic", box_only) for part in parts])
    return _for_task(merge(parts), task, box_only)


def read_labels(root: Path) -> DatasetInfo:
    """A folder as it is, with no split made."""
    return _read(Folder(root, ReadOptions()), prefer_masks=False)


def record_by_name(root: str | os.PathLike[str], task: str, **options: Any) -> SplitRecord:
    """The record of a run that kept none, made from its data by the rules that it followed."""
    reading = _reading(folders_of(root)[0], task, options)
    splits = {
        split: [sample for sample in own if sample.path.name.lower().endswith(_FIRST_SUFFIXES)]
        for split, own in reading.description.splits.items()
    }
    if splits.get("train") and "val" not in splits:
        splits["train"], splits["val"] = hold_out_by_name(splits["train"])
    return SplitRecord.of({name: [s.path for s in splits.get(name, ())] for name in SPLITS[:2]})


def _reading(root: Path, task: str | None, options: dict[str, Any]) -> _Reading:
    if task not in (None, *TASKS):
        raise UserError(f"The task is {', '.join(TASKS)} or None, not {task!r}.")
    folder = Folder(root, ReadOptions.parse(options))
    key = folder.options, task == "semantic", hash(frozenset(folder.stamps.items()))
    if root not in _cache or _cache[root].key != key:
        _cache.pop(root, None)
        was_collecting = gc.isenabled()
        gc.disable()  # millions of new objects and no cycles: collecting would double the time
        try:
            description = _read(folder, prefer_masks=task == "semantic")
        finally:
            if was_collecting:
                gc.enable()
        _cache[root] = _Reading(key, description, folder.options, excess_loss(folder, description))
    return _cache[root]


def _read(folder: Folder, prefer_masks: bool) -> DatasetInfo:
    readers = _readers(folder, prefer_masks)
    if wanted := folder.options.format:
        if wanted not in readers:
            found = ", ".join(readers) or "none"
            raise UserError(f"{folder.root} has no labels for --format {wanted} (found: {found}).")
    elif not readers:
        raise _nothing_found(folder)
    else:
        has_objects = readers.keys() > {"voc"}  # labelImg leaves its XML beside what it converts
        choices = [name for name in readers if name != "voc" or not has_objects]
        choices = ["masks"] if "masks" in readers else choices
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
    mark_predicted(folder, description)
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
    if folder.options.masks:
        return {"masks": partial(mask_folders.read_masks, folder, mask_folders.find_pairs(folder))}
    if folder.options.format in (None, "coco", "labelme"):
        coco_files, labelme_files = _json_files(folder)
        if coco_files:
            readers["coco"] = partial(coco.read_coco, folder, coco_files)
        if labelme_files:
            readers["labelme"] = partial(labelme.read_labelme, folder, labelme_files)
    if label_files := yolo.find_label_files(folder):
        readers["yolo"] = partial(yolo.read_yolo, folder, label_files)
    wants_masks = prefer_masks or not readers or folder.options.format == "masks"
    if xml_files := voc.find_files(folder):
        readers["voc"] = partial(voc.read_voc, folder, xml_files)
        wants_masks &= prefer_masks or folder.options.format == "masks"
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
    hint = propose_globs(folder) or (
        "Labels can be COCO JSON, LabelMe JSON, Pascal VOC XML, YOLO text files, or masks named "
        "like their images; for masks in another layout, pass --images GLOB --masks GLOB."
    )
    if folder.options.annotations:
        hint = f"No label file matches --annotations {folder.options.annotations}."
    elif not folder.images and (archives := folder.having(".zip", ".tar", ".gz", ".7z", ".rar")):
        hint = f"Unpack {posixpath.basename(archives[0])} first."
    elif folder.having(".xml"):
        hint = "Only Pascal VOC's kind of XML is read: export that, COCO JSON or YOLO."
    if OURS in folder.reports:
        hint = "To train on masks that began as our predictions, pass --annotations FOLDER."
    count = len(set(folder.images) - folder.accounted)
    found = f"{folder.root} has {count:,} images and no labels for them."
    return UserError(" ".join([found, hint, *folder.problems]))


def _for_task(read: DatasetInfo, task: str | None, box_only: str | None) -> DatasetInfo:
    """A view of what was read, which stays as it is for the next caller."""
    description = replace(read, problems=list(read.problems))
    if read.has_class_masks:
        if task not in (None, "semantic"):
            raise UserError(
                f"{read.root} has class masks, which do not tell objects apart. "
                "Train a upernet model, or pass --mask-values objects if each value is one object."
            )
        return description

    if box_only == "fill":
        _edit(description, lambda i: i if i.mask else replace(i, mask=i.region))
    samples = list(description.samples)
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
