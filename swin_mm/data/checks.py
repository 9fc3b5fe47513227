"""What a dataset holds and what is wrong with it."""

import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from swin_mm.data.folder import words
from swin_mm.data.hold_out import source_name
from swin_mm.data.info import DatasetInfo, Sample
from swin_mm.data.reading import Places, read_dataset
from swin_mm.errors import UserError, some
from swin_mm.files import file_digest
from swin_mm.printout import printable, table

_FORMAT_NAMES = {
    "coco": "COCO JSON",
    "labelme": "LabelMe",
    "yolo": "YOLO",
    "voc": "Pascal VOC XML",
    "masks": "mask files",
}
_TASK_NAMES = {"instance": "objects with masks", "box": "boxes", "semantic": "a class per pixel"}


def inspect_dataset(root: Places, task: str | None = None, **options: Any) -> DatasetInfo:
    """Read and check a dataset. Where training could not start, `error` says why."""
    try:
        description = read_dataset(root, task, **options)
    except UserError as error:
        place = root if isinstance(root, str | os.PathLike) else " + ".join(map(str, root))
        return DatasetInfo(Path(place), task=task, problems=[str(error)], error=str(error))
    counts = {split: description.counts(split) for split in description.splits}
    description.problems += _class_problems(description, counts) + _leaks(description)
    if "train" in counts and "val" not in counts:
        description.problems.append(
            "No image can validate, so training gives no score. Correct or add some labels."
        )
    description.error = _obstacle(description, counts)
    if description.error:
        description.problems.insert(0, description.error)
    return description


def check_dataset(root: Places, task: str | None = None, **options: Any) -> DatasetInfo:
    """`inspect_dataset`, raising `UserError` where training could not start."""
    description = inspect_dataset(root, task, **options)
    if description.error:
        raise UserError(description.error)
    return description


def summarise(description: DatasetInfo) -> dict[str, Any]:
    """The plain data that `swin-mm check --json` prints."""
    return {
        "format": description.format,
        "task": description.task,
        "classes": list(description.classes),
        "splits": {split: _contents(description, split) for split in description.splits},
        "problems": list(description.problems),
    }


def _contents(description: DatasetInfo, split: str) -> dict[str, Any]:
    samples, counts = description.splits[split], description.counts(split)
    contents = {
        "images": len(samples),
        "counts": dict(zip(description.classes, counts, strict=True)),
    }
    if description.task != "semantic":
        return contents
    area = sum(sample.width * sample.height for sample in samples)
    return contents | {"unlabelled": round(1 - sum(counts) / area, 4)}


def format_summary(description: DatasetInfo) -> str:
    """The text that `swin-mm check` prints."""
    lines = list(map(str, description.folders or [description.root]))
    if description.format and description.task and description.splits:
        splits = summarise(description)["splits"]
        unit = "pixels" if description.task == "semantic" else "objects"
        rows = [["", *splits], ["images", *(f"{own['images']:,}" for own in splits.values())]]
        rows += [[unit, *(f"{sum(own['counts'].values()):,}" for own in splits.values())]]
        rows += [
            [f"  {name}", *(f"{own['counts'][name]:,}" for own in splits.values())]
            for name in description.classes
        ]
        if description.task == "semantic":
            rows += [["unlabelled", *(f"{own['unlabelled']:.1%}" for own in splits.values())]]
        formats = " + ".join(_FORMAT_NAMES[name] for name in description.format.split(" + "))
        lines += [
            f"Format   {formats}, {_TASK_NAMES[description.task]}",
            f"Classes  {len(description.classes)}",
            f"Sizes    {_sizes(description)}",
            "",
            *table(rows),
        ]
    problems = description.problems
    lines += ["", f"Problems ({len(problems)})" if problems else "No problems found."]
    lines += [f"- {problem}" for problem in problems]
    return printable(lines)


def _sizes(description: DatasetInfo) -> str:
    sizes = [(s.width, s.height) for s in description.samples]
    sizes.sort(key=lambda size: (size[0] * size[1], size))
    low, middle, high = (f"{w}×{h}" for w, h in (sizes[0], sizes[len(sizes) // 2], sizes[-1]))
    return f"all {low}" if low == high else f"{low} to {high}, median {middle}"


def _obstacle(description: DatasetInfo, counts: dict[str, list[int]]) -> str | None:
    if "train" not in counts:
        return (
            f"There is only a {' and a '.join(counts) or 'missing'} split, which can be scored but "
            "not trained on. Add a train split, or rename this one."
        )
    present = [name for name, n in zip(description.classes, counts["train"], strict=True) if n]
    if description.task == "semantic" and len(present) < 2:
        return (
            f"The training masks hold {f'only {present[0]}' if present else 'no class'}, so there "
            "is nothing to learn. Check the export, and any --ignore-value or --mask-threshold."
        )
    for split in ("train", "val"):
        if split in counts and not any(counts[split]):
            return (
                f"The {split} split has no labels. Check the export. "
                + " ".join(problem for problem in description.problems if "left out" in problem)
            ).strip()
    return None


def _class_problems(description: DatasetInfo, counts: dict[str, list[int]]) -> list[str]:
    classes = description.classes
    used = [any(own[label] for own in counts.values()) for label in range(len(classes))]
    found = {"Classes with no example": [n for n, u in zip(classes, used, strict=True) if not u]}
    for split, own in counts.items():
        absent = [name for name, n, u in zip(classes, own, used, strict=True) if u and not n]
        found[f"Classes missing from {split}"] = absent
    spellings = Counter(tuple(words(name.lower())) for name in classes)
    alike = [name for name in classes if spellings[tuple(words(name.lower()))] > 1]
    found["Class names that differ only in case or punctuation"] = alike
    return [f"{kind} ({len(names):,}): {some(names)}" for kind, names in found.items() if names]


def _leaks(description: DatasetInfo) -> list[str]:
    """Images that are scored and also trained on."""
    train = description.splits.get("train", [])
    by_fingerprint = defaultdict(list)
    for sample in train:
        by_fingerprint[sample.fingerprint].append(sample)
    sources = {source_name(sample): sample for sample in train if ".rf." in sample.path.name}
    digests: dict[int, dict[str, Sample]] = {}

    def copy_of(sample: Sample) -> Sample | None:
        if sample.fingerprint not in by_fingerprint:
            return None
        if sample.fingerprint not in digests:
            digests[sample.fingerprint] = {
                file_digest(s.path): s for s in by_fingerprint[sample.fingerprint]
            }
        return digests[sample.fingerprint].get(file_digest(sample.path))

    found = defaultdict(list)
    for split, samples in description.splits.items():
        for sample in samples if split != "train" else ():
            if sample.part:
                continue
            if twin := copy_of(sample):
                kind = f"The same image in train and {split}, which inflates scores"
            elif twin := sources.get(source_name(sample)):
                kind = f"Roboflow copies of one source name in train and {split}"
            else:
                continue
            found[kind].append(f"{description.name(sample.path)} = {description.name(twin.path)}")
    return [f"{kind} ({len(pairs):,}): {some(pairs)}" for kind, pairs in found.items()]
