"""Several folders as one dataset, with their classes matched by name."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from swin_mm.data.hold_out import near_copies
from swin_mm.data.info import EVERY_CLASS, IGNORE, DatasetInfo, Sample
from swin_mm.data.mask_files import MaskCoding
from swin_mm.data.splits import SPLITS
from swin_mm.errors import some
from swin_mm.files import file_digest


def merge(parts: Sequence[DatasetInfo]) -> DatasetInfo:
    roots = tuple(part.root for part in parts)
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    formats = " + ".join(dict.fromkeys(str(part.format) for part in parts))
    merged = DatasetInfo(Path(os.path.commonpath(roots)), formats, parts[0].task, classes)
    merged.folders, merged.has_class_masks = roots, any(part.has_class_masks for part in parts)
    ids: dict[str, int] = {}
    for part in parts:
        for name, wish in zip(part.classes, part.class_ids, strict=True):
            taken = ids.values()
            ids.setdefault(name, max(taken) + 1 if wish in taken else wish)
    merged.class_ids = list(ids.values())

    for part in parts:
        labels = [classes.index(name) for name in part.classes]
        codings: dict[int, MaskCoding] = {}
        for split, samples in part.splits.items():
            moved = (_relabelled(sample, labels, codings) for sample in samples)
            merged.splits.setdefault(split, []).extend(moved)
        name = merged.name(part.root)
        merged.problems += [f"{name}: {problem}" for problem in part.problems]
        used = {labels[label] for sample in part.samples for label in sample.labels}
        if absent := [own for label, own in enumerate(classes) if label not in used]:
            merged.problems.append(
                f"{name} has no {some(absent)}, so its images teach that as background. "
                "If they show any, label it."
            )
    merged.splits = {split: merged.splits[split] for split in SPLITS if split in merged.splits}
    return merged


def _relabelled(sample: Sample, labels: list[int], codings: dict[int, MaskCoding]) -> Sample:
    if (coding := sample.coding) and id(coding) not in codings:
        table = {code: n if n == IGNORE else labels[n] for code, n in coding.labels.items()}
        codings[id(coding)] = replace(coding, labels=table)
    return replace(
        sample,
        instances=[
            one if one.label == EVERY_CLASS else replace(one, label=labels[one.label])
            for one in sample.instances
        ],
        pixels={labels[label]: count for label, count in sample.pixels.items()},
        coding=codings.get(id(coding)),
        image_id=None,
    )


def kept_apart(
    parts: Sequence[DatasetInfo], held: Sequence[list[Sample]], version: int
) -> tuple[DatasetInfo, ...]:
    """What one folder holds out trains after all, if another trains on a near-copy of it."""
    out = tuple(sample.path for own in held for sample in own if not sample.part)
    labelled = {one.fingerprint for part in parts for one in part.samples if not one.is_predicted}
    train = (one for part in parts for one in part.splits.get("train", ()))
    rest = tuple(s.path for s in train if not (s.is_predicted and s.fingerprint in labelled))
    if not (out and rest) or len(leaks := near_copies(out, rest, version)) in (0, len(out)):
        return tuple(parts)

    def mended(part: DatasetInfo) -> DatasetInfo:
        val = part.splits.get("val", [])
        splits = {"train": [*part.splits.get("train", ()), *(s for s in val if s.path in leaks)]}
        splits["val"] = [sample for sample in val if sample.path not in leaks]
        return replace(part, splits={k: own for k, own in (part.splits | splits).items() if own})

    return tuple(map(mended, parts))


def without_repeats(parts: Sequence[DatasetInfo]) -> tuple[DatasetInfo, ...]:
    """A model's labels give way to a person's of the same image."""
    twins = defaultdict(list)
    for sample in (one for part in parts for one in part.samples if not one.is_predicted):
        twins[sample.fingerprint].append(sample.path)

    def is_repeat(sample: Sample) -> bool:
        others = twins.get(sample.fingerprint, ()) if sample.is_predicted else ()
        return any(file_digest(path) == file_digest(sample.path) for path in others)

    def thinned(part: DatasetInfo) -> DatasetInfo:
        if not (gone := [part.name(one.path) for one in part.samples if is_repeat(one)]):
            return part
        train = [sample for sample in part.splits["train"] if not is_repeat(sample)]
        said = f"Model-labelled images that another folder labels, left out: {some(gone)}"
        return replace(part, splits=part.splits | {"train": train}, problems=[*part.problems, said])

    return tuple(map(thinned, parts))
