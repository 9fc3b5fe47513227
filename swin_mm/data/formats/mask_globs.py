"""Images and masks in any layout: pairing them by two globs, and proposing those globs."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations

from swin_mm.data.folder import Folder, fold
from swin_mm.data.mask_files import scan_mask
from swin_mm.errors import UserError

_WILDCARDS = {"**/": "((?:[^/]+/)*)", "*": "([^/]*)", "?": "([^/])"}
_MOST_WILDCARDS = 6
_FILES, _GLOBS, _WORDS = 20_000, 100, 8  # the most that a proposal looks at


def pair_by_globs(folder: Folder, images: str, masks: str) -> dict[str, list[str]]:
    """The images that each mask could belong to. More wildcards in `masks` number its objects."""
    found = _matches(folder, masks, "--masks")
    owners = defaultdict(list)
    for name, key in _matches(folder, images, "--images").items():
        if name not in found:
            owners[key].append(name)
    length = len(next(iter(owners), ()))
    pairs = {name: owners.get(key[:length], []) for name, key in found.items()}
    if not any(pairs.values()):
        raise UserError(
            f"No image of {images} has a mask in {masks}, such as {min(found)}. "
            f"Each * must match the same text in both. {propose_globs(folder)}".strip()
        )
    return pairs


def _matches(folder: Folder, glob: str, flag: str) -> dict[str, tuple[str, ...]]:
    """What the wildcards match in each name. One that takes in the file's suffix leaves it out."""
    path = posixpath.normpath(glob.replace("\\", "/")).removeprefix(f"{folder.root.as_posix()}/")
    stem = path.removesuffix(".*")
    parts = re.split(r"(\*\*/|\*|\?)", re.sub(r"\*{2,}(?!/)", "*", fold(stem)))
    if len(parts) // 2 > _MOST_WILDCARDS:
        raise UserError(f"{flag} takes at most {_MOST_WILDCARDS} wildcards.")
    ending = r"\.[^./]+" * path.endswith("*")
    pattern = re.compile(
        "".join(_WILDCARDS.get(part) or re.escape(part) for part in parts) + ending
    )
    found = {n: match.groups() for n in folder.images if (match := pattern.fullmatch(fold(n)))}
    if not found:
        raise UserError(
            f"{flag} {glob} matches no image in {folder.root}. It is relative to that folder, "
            f"and needs quotes in a shell. {propose_globs(folder)}".strip()
        )
    return found


def propose_globs(folder: Folder) -> str:
    """A sentence with the two globs that pair the most files, if one of them gives masks."""
    files: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    names = [name for name in folder.images if name not in folder.accounted]
    for name in names if len(names) <= _FILES else ():
        for glob, key in _globs_of(name):
            files[glob][key] = name
    widest = sorted(files, key=lambda glob: (-len(files[glob]), len(glob)))[:_GLOBS]
    shared = {pair: files[pair[0]].keys() & files[pair[1]] for pair in combinations(widest, 2)}
    for pair in sorted(shared, key=lambda pair: -len(shared[pair]))[:10]:
        if len(keys := shared[pair]) * 4 < max(len(names), 5):
            break
        with suppress(UserError):
            values = [len(scan_mask(folder.root / files[g][min(keys)]).counts) for g in pair]
            (few, masks), (many, images) = sorted(zip(values, pair, strict=True))
            if few <= 256 and 2 * few < many:
                return f"If these are images and masks, pass --images '{images}' --masks '{masks}'."
    return ""


def _globs_of(name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The name with a run of its words, one of its folders or both left open, and what is left."""
    *folders, base = name.split("/")
    stem, suffix = posixpath.splitext(base)
    words = list(re.finditer(r"\d+|[^\W\d_]+", stem))[:_WORDS]
    spans = [(a.start(), b.end()) for i, a in enumerate(words) for b in words[i:]]
    bases = [(f"{stem[:i]}*{stem[j:]}{suffix}", (stem[i:j],)) for i, j in [(0, len(stem)), *spans]]
    places = [([*folders[:i], "*", *folders[i + 1 :]], (own,)) for i, own in enumerate(folders)]
    for place, first in [(folders, ()), *places]:
        for glob, second in [*bases, (base, ())]:
            yield "/".join([*place, glob]), (*first, *second)
