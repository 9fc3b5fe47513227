"""Splits by their usual names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from swin_mm.data.folder import Folder, shared_depth, stem, words

SPLITS = ("train", "val", "test")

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
    parts = _without_class_names({path: path.split("/") for path in paths})
    common = shared_depth(parts)
    found = {path: _innermost(own[common:], whole=False) for path, own in parts.items()}
    if len(set(found.values())) < 2:
        found = {path: _innermost(own, whole=True) for path, own in parts.items()}
    rest = "" if "train" in found.values() else "train"
    return {path: split or rest for path, split in found.items()}


def _without_class_names(parts: dict[str, list[str]]) -> dict[str, list[str]]:
    """Blank each `train` whose siblings all name no split: beside `bus` it is a class."""
    siblings = defaultdict(set)
    for own in parts.values():
        for depth, part in enumerate(own):
            siblings[*own[:depth]].add(_innermost([part], whole=False))
    return {
        path: [
            "" if siblings[*own[:depth]] == {"train", None} else part
            for depth, part in enumerate(own)
        ]
        for path, own in parts.items()
    }


def role_of(name: str) -> tuple[str, ...]:
    """What a file's folder has in common with its twins in the other splits."""
    return tuple(word for word in words(posixpath.dirname(name)) if word not in SPLIT_WORDS)


def split_by_folder(
    folder: Folder, names: Iterable[str], lists: str = "segmentation"
) -> dict[str, str]:
    """The split of each file that has one, from its folders or else from lists of files.

    Pascal VOC has lists for several tasks, of which `lists` is the folder.
    """
    names = list(names)
    by_folder = name_splits({posixpath.dirname(name) for name in names})
    splits = {name: by_folder[posixpath.dirname(name)] for name in names}
    if len(set(splits.values())) < 2 and (listed := _listed_splits(folder, names, lists)):
        rest = "" if "train" in listed.values() else "train"
        splits = {name: listed.get(stem(name), rest) for name in names}
    folder.report_each("Files in no split, left out", (name for name in names if not splits[name]))
    return {name: split for name, split in splits.items() if split}


def _innermost(parts: list[str], *, whole: bool) -> str | None:
    for part in reversed(parts):
        own = [word for word in words(part) if not word.isdigit()]
        named = {SPLIT_WORDS[word] for word in own if word in SPLIT_WORDS}
        if len(named) == 1 and not (whole and set(own) - SPLIT_WORDS.keys() - _FILLER):
            return named.pop()
    return None


def _listed_splits(folder: Folder, names: list[str], task: str) -> dict[str, str]:
    """Splits by stem, from lists of files such as Pascal VOC's `ImageSets/Segmentation/val.txt`."""
    lists = [name for name in folder.having(".txt") if stem(name) in SPLIT_WORDS]
    folder.accounted.update(lists)
    lists = [name for name in lists if task in words(name)] or lists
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
