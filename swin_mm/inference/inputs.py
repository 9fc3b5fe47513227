"""Files, folders and globs as one list of images and videos."""

import glob
import os
from collections.abc import Buffer, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from swin_mm.data.folder import INPUTS_RECORD, LABELS_RECORD
from swin_mm.data.images import IMAGE_SUFFIXES, PICTURE_SUFFIXES, Source
from swin_mm.data.signature import is_signed
from swin_mm.data.video import is_video
from swin_mm.errors import is_barred


class File(NamedTuple):
    path: Path
    name: str  # its path inside the folder that was given, or else its own name
    listed: bool  # found in a folder or by a glob, as against named


def is_many(source: str | os.PathLike[str]) -> bool:
    """Whether a path stands for a folder or a glob. An existing file's name is taken literally."""
    path = Path(source).expanduser()
    return path.is_dir() or (not path.exists() and glob.escape(str(path)) != str(path))


def as_iterable(inputs: Source | Iterable[Source]) -> Iterable[Source]:
    single = isinstance(inputs, str | os.PathLike | Image.Image | np.ndarray | Buffer)
    single = single or hasattr(inputs, "read")
    return [inputs] if single or not isinstance(inputs, Iterable) else inputs  # type: ignore[list-item, return-value]


def find_files(source: str | os.PathLike[str]) -> list[File]:
    """The one file named, or the pictures under a folder or matching a glob, less our own."""
    path = Path(source).expanduser()
    if not is_many(path):
        return [File(path, path.name, listed=False)]
    if path.is_dir():
        return [File(file, file.relative_to(path).as_posix(), True) for file in _images([path])]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
    # glob passes over a folder that it may not list.
    searched = {
        part.parent for part in (path, *path.parents) if is_many(part) and not part.is_dir()
    }
    folders = (f for each in sorted(searched) for f in glob.glob(f"{each}/", recursive=True))
    closed = (Path(folder) for folder in folders if not os.access(folder, os.R_OK))
    wanted = chain(matches, closed)
    return [File(file, file.name, True) for file in dict.fromkeys(_images(wanted))]


def nothing_in(source: str | os.PathLike[str]) -> str:
    return f"{source} has no images ({' '.join(sorted(IMAGE_SUFFIXES))}) or videos. Check the path."


def _images(paths: Iterable[Path], above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            is_picture = path.name.lower().endswith(PICTURE_SUFFIXES) or is_video(path)
            if (is_picture and not is_signed(path)) or is_barred(path):  # it may be a folder
                yield path
        elif above and (path / LABELS_RECORD).exists() and (path.parent / INPUTS_RECORD).exists():
            continue  # copies of earlier inputs
        elif (real := path.resolve()) not in above:  # a link may lead back up
            try:
                inside = sorted(child for child in path.iterdir() if not child.name.startswith("."))
            except OSError:
                yield path  # reading it fails too, and so it is named among the failures
            else:
                yield from _images(inside, above | {real})
