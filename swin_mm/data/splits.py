"""Splits by their usual names, and a held-out validation split where there is none."""

import hashlib
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from swin_mm.data.description import Sample
from swin_mm.data.folder import Folder, shared_depth, stem, words

SPLITS = ("train", "val", "test")
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 2000

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainannot", "trainset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valannot", "valset"), "val"),
    **dict.fromkeys(("eval", "evaluation", "minival"), "val"),
    **dict.fromkeys(("test", "testing", "testannot", "testset"), "test"),
}
_FILLER = {"instances", "annotations", "images", "masks", "labels", "coco", "json", "set"}


def name_splits(paths: Iterable[str]) -> dict[str, str]:
    """The split of each path, from its innermost part that names one.

    A word inside a longer name (`bolts_val`) counts only where it tells paths apart. Paths that
    name no split train, unless others do: then they get "".
    """
    parts = {path: path.split("/") for path in paths}
    common = shared_depth(parts)
    found = {path: _innermost(own[common:], whole=False) for path, own in parts.items()}
    if len(set(found.values())) < 2:
        found = {path: _innermost(own, whole=True) for path, own in parts.items()}
    rest = "" if "train" in found.values() else "train"
    return {path: split or rest for path, split in found.items()}


def split_by_folder(folder: Folder, names: Iterable[str]) -> dict[str, str]:
    """The split of each file that has one, from its folders or else from lists of files."""
    names = list(names)
    by_folder = name_splits({posixpath.dirname(name) for name in names})
    splits = {name: by_folder[posixpath.dirname(name)] for name in names}
    if len(set(splits.values())) < 2 and (listed := _listed_splits(folder, names)):
        rest = "" if "train" in listed.values() else "train"
        splits = {name: listed.get(stem(name), rest) for name in names}
    folder.report_each("Files in no split, left out", (name for name in names if not splits[name]))
    return {name: split for name, split in splits.items() if split}


def source_name(sample: Sample) -> str:
    """A file's stem, without the mark that Roboflow gives each augmented copy."""
    return re.sub(r"_[a-z]+\.rf\.[0-9a-f]+$", "", stem(sample.path.name))


def hold_out(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Training and validation samples, chosen by file name alone.

    Copies of an image stay on one side, and every class keeps a training image if it can.
    With a single labelled image, both are all of the samples.
    """
    groups: dict[str, list[Sample]] = defaultdict(list)
    first_copy: dict[int, str] = {}
    for sample in sorted(samples, key=source_name):
        groups[first_copy.setdefault(sample.fingerprint, source_name(sample))].append(sample)
    ranked = [groups[name] for name in sorted(groups, key=_rank)]
    if len(ranked) < 2:  # copies of one picture, or files of one name in different folders
        ranked = [[sample] for sample in samples]
    labels = [set().union(*(sample.labels for sample in group)) for group in ranked]
    left = Counter(label for group in labels for label in group)
    wanted = min(max(round(len(samples) * HELD_OUT_SHARE), 1), MOST_HELD_OUT)
    # Something to score comes first: a small split could otherwise hold only empty images.
    first = next((i for i, own in enumerate(labels) if own and min(left[x] for x in own) > 1), None)
    if first is None:  # every labelled image is the only example of some class
        labelled = [group for group, own in zip(ranked, labels, strict=True) if own]
        if len(labelled) < 2:
            return samples, samples
        first = ranked.index(labelled[0])
        left.update(labels[first])
    held: set[int] = set()
    for i in dict.fromkeys([first, *range(len(ranked))]):
        fits = len(held) < wanted and len(held) + len(ranked[i]) < len(samples)
        if fits and all(left[label] > 1 for label in labels[i]):
            left.subtract(labels[i])
            held.update(map(id, ranked[i]))
    return [s for s in samples if id(s) not in held], [s for s in samples if id(s) in held]


def _rank(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(name)).digest()


def _innermost(parts: list[str], *, whole: bool) -> str | None:
    for part in reversed(parts):
        own = [word for word in words(part) if not word.isdigit()]
        named = {SPLIT_WORDS[word] for word in own if word in SPLIT_WORDS}
        if len(named) == 1 and not (whole and set(own) - SPLIT_WORDS.keys() - _FILLER):
            return named.pop()
    return None


def _listed_splits(folder: Folder, names: list[str]) -> dict[str, str]:
    """Splits by stem, from lists of files such as Pascal VOC's `ImageSets/Segmentation/val.txt`."""
    lists = [name for name in folder.having(".txt") if stem(name) in SPLIT_WORDS]
    lists = [name for name in lists if "segmentation" in words(name)] or lists
    lists = [name for name in lists if stem(name) != "trainval"]
    stems = set(map(stem, names))
    listed: dict[str, str] = {}
    for name in sorted(lists, key=lambda name: SPLIT_WORDS[stem(name)] != "train"):
        split = SPLIT_WORDS[stem(name)]
        for _, line in folder.lines(name):
            path = line.strip('"').replace("\\", "/")
            # A stem may hold dots or spaces, and a line may go on to name the mask.
            readings = stem(path + "."), stem(path), stem(re.split(r"[\s,]", path)[0] or path)
            if (key := next((key for key in readings if key in stems), None)) is None:
                folder.report(f"Listed in {name} but not found with labels", line)
            elif listed.setdefault(key, split) != split:
                folder.report(f"Listed for both {listed[key]} and {split}; kept out of train", line)
                listed[key] = split if listed[key] == "train" else listed[key]
    return listed
