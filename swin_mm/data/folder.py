"""The files of a dataset folder, and the problems met while reading them."""

import json
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from swin_mm.data.images import IMAGE_SUFFIXES, PICTURE_SUFFIXES, ImageInfo, probe_image
from swin_mm.data.options import ReadOptions
from swin_mm.data.signature import is_signed
from swin_mm.errors import UserError, require_access, some

MAX_FILES = 2_000_000
UNREADABLE = "Unreadable files, left out"
OURS = "Our own predictions, not read"
LABELS_RECORD, INPUTS_RECORD = "model-labelled.json", ".inputs.json"  # both are `predict`'s
_LITTER = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}
# What a run's or Python's own folder holds, which may lie inside a dataset.
_NO_DATA = [{"last.pth", "history.json"}, {"vis_data"}, {"pyvenv.cfg"}]


def fold(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def stem(name: str) -> str:
    return fold(posixpath.splitext(posixpath.basename(name))[0])


def suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def words(name: str) -> list[str]:
    """Lower-case runs of letters or digits: `JPEGImages_2` gives jpeg, images, 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"\d+|[^\W\d_]+", fold(spaced))


def shared_depth(paths: Iterable[str]) -> int:
    """How many leading parts the paths have in common."""
    columns = zip(*(path.split("/") for path in paths), strict=False)
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, columns)))


def read_json(path: Path, name: str, **keywords: Any) -> Any:
    try:
        return json.loads(path.read_bytes(), **keywords)
    except OSError as error:
        raise UserError(f"{name} cannot be read ({error.strerror}). Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON ({error}). Export it again.") from None


class Reports:
    """The problems that do not stop the reading."""

    def __init__(self) -> None:
        self.reports: dict[str, list[str]] = defaultdict(list)
        self.accounted: set[str] = set()  # the files that were used, or named in a report
        self.lost: dict[str, str] = {}  # for each labelled image that a fault cost, its report

    def report(self, problem: str, *places: str) -> None:
        """Record a problem. One kind makes one line, which lists its places."""
        self.reports[problem].extend(places)
        self.accounted.update(places)

    def leave_out(self, problem: str, name: str, detail: str = "", labelled: bool = True) -> None:
        """Report a file that a fault makes unusable."""
        self.report(problem, f"{name} {detail}".strip())
        self.accounted.add(name)
        if labelled:
            self.lost[name] = problem

    def report_each(self, problem: str, places: Iterable[str]) -> None:
        for place in places:
            self.report(problem, place)

    def line(self, problem: str) -> str:
        places = self.reports[problem]
        return (
            f"{problem} ({len(places):,}): {some([*dict.fromkeys(places)])}" if places else problem
        )

    @property
    def problems(self) -> list[str]:
        return list(map(self.line, self.reports))


class Folder(Reports):
    """Files are named by their POSIX path below the root."""

    def __init__(self, root: Path, options: ReadOptions) -> None:
        super().__init__()
        self.root, self.options = root, options
        self.stamps = _list_files(root)
        # Labels that still lie where `predict` put them are no part of a dataset around them.
        made = (Path(name).parent for name in self.stamps if name.endswith(f"/{LABELS_RECORD}"))
        inner = tuple(
            f"{place.as_posix()}/"
            for place in made
            if len(place.parts) > 1 and (root / place.parent / INPUTS_RECORD).exists()
        )
        self.report_each("Our own labels, not read (give each a --data of its own)", inner)
        self.files = sorted(name for name in self.stamps if not name.startswith(inner))

    @cached_property
    def images(self) -> list[str]:
        """Also those that cannot be read, unless a readable one has their name, as a raw's JPEG."""
        readable = self.having(*IMAGE_SUFFIXES)
        stems, pictures = set(map(stem, readable)), self.having(*PICTURE_SUFFIXES)
        unread = (name for name in set(pictures).difference(readable) if stem(name) not in stems)
        ours = self.signed(n for n in readable if n.endswith((".overlay.jpg", "samples.png")))
        return sorted({*readable, *unread} - ours)

    def signed(self, names: Iterable[str]) -> set[str]:
        """Those of `names` that swin_mm wrote, which are reported."""
        ours = [name for name in names if is_signed(self.root / name)]
        self.report_each(OURS, ours)
        return set(ours)

    def having(self, *suffixes: str) -> list[str]:
        return [name for name in self.files if name.lower().endswith(suffixes)]

    def selected(self, names: Iterable[str]) -> list[str]:
        """Those annotation files that --annotations lets through."""
        if not self.options.annotations:
            return list(names)
        patterns = fold(self.options.annotations).replace("\\", "/").split(",")
        return [n for n in names if any(fnmatchcase(fold(n), f"*{p.strip()}*") for p in patterns)]

    def text(self, name: str) -> str:
        try:
            return (self.root / name).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            raise UserError(f"{name} cannot be read ({error.strerror}).") from None

    def lines(self, name: str) -> list[tuple[int, str]]:
        """Numbered lines, without blank ones and comments."""
        lines = enumerate((line.strip() for line in self.text(name).splitlines()), 1)
        return [(number, line) for number, line in lines if line and not line.startswith("#")]

    def json(self, name: str, **keywords: Any) -> Any:
        return read_json(self.root / name, name, **keywords)

    def probe(self, name: str, labelled: bool = True) -> ImageInfo | None:
        """An image's size, or None, with a report, if it cannot be used."""
        try:
            return probe_image(self.root / name)
        except UserError as error:
            self.leave_unreadable(name, error, labelled)
            return None

    def leave_unreadable(self, name: str, error: UserError, labelled: bool = True) -> None:
        detail = str(error).removeprefix(str(self.root / name)).removeprefix(name)
        self.leave_out(UNREADABLE, name, detail.strip(" ."), labelled)

    def find_images(self, written: str, beside: str) -> list[str]:
        """The images that best fit a path written in the file `beside`, perhaps on another machine.

        The longest shared ending wins, then the nearest folder.
        """
        path = written.strip().replace("\\", "/")
        exact = posixpath.normpath(posixpath.join(posixpath.dirname(beside), path))
        if exact in self.stamps:
            return [exact]
        for spelling in (path, unquote(path)):
            parts = fold(spelling).split("/")
            ending: list[str] = []
            for start in range(len(parts)):
                if ending := self._by_ending.get("/".join(parts[start:]), []):
                    break
            if ending:
                return self._nearest(ending, beside)
        if suffix(exact) in IMAGE_SUFFIXES and os.path.isfile(self.root / exact):
            return [exact]  # outside the folder
        converted = self.by_stem.get(stem(path)) or self.by_stem.get(fold(posixpath.basename(path)))
        return self._nearest(converted, beside) if converted else []

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.images:
            index[stem(name)].append(name)
        return dict(index)

    def namesakes(self, name: str) -> list[str]:
        """The images beside a file that have its stem."""
        return self._by_place.get((posixpath.dirname(name), stem(name)), [])

    @cached_property
    def _by_place(self) -> dict[tuple[str, str], list[str]]:
        index = defaultdict(list)
        for name in self.images:
            index[posixpath.dirname(name), stem(name)].append(name)
        return dict(index)

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.images:
            parts = fold(name).split("/")
            for start in range(len(parts)):
                index["/".join(parts[start:])].append(name)
        return dict(index)

    @staticmethod
    def _nearest(names: list[str], beside: str) -> list[str]:
        if len(names) == 1:
            return names
        own_words = set(words(beside))

        def nearness(name: str) -> tuple[int, int, bool]:
            folder = posixpath.dirname(name)
            shared = shared_depth([beside, name])
            return shared, len(own_words & set(words(folder))), "images" in words(folder)

        scores = [nearness(name) for name in names]
        best = max(scores)
        return [name for name, score in zip(names, scores, strict=True) if score == best]


def _list_files(root: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file, through links, without the litter of file managers."""
    require_access(root)
    if not os.path.isdir(root):
        fault = "is a file" if os.path.exists(root) else "does not exist"
        raise UserError(f"{root} {fault}. Give the folder of the dataset, unpacked.")
    stamps: dict[str, tuple[int, int]] = {}
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    visited = 0
    while pending:
        prefix, ancestors = pending.pop()
        real = os.path.realpath(root / prefix)
        if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
            continue  # a link back up
        try:
            entries = [e for e in os.scandir(real) if e.name[0] != "." and e.name not in _LITTER]
        except OSError as error:
            raise UserError(f"{root / prefix} cannot be listed ({error.strerror}).") from None
        if prefix and any(map({entry.name for entry in entries}.issuperset, _NO_DATA)):
            continue
        if (visited := visited + len(entries)) > MAX_FILES:
            raise UserError(f"{root} holds over {MAX_FILES:,} files. Give one dataset's folder.")
        for entry in entries:
            if os.path.isdir(entry):
                pending.append((f"{prefix}{entry.name}/", (*ancestors, real)))
            elif os.path.isfile(entry):
                status = entry.stat()
                stamps[prefix + entry.name] = status.st_size, status.st_mtime_ns
            else:
                require_access(entry.path)
                if entry.is_symlink() and not os.path.exists(entry):  # reading it will say so
                    stamps[prefix + entry.name] = 0, 0
    return stamps
