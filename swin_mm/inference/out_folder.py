"""The folder that `predict` writes into: which input each result is of, and which model made it."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from swin_mm.data.folder import INPUTS_RECORD
from swin_mm.data.images import probe_image
from swin_mm.data.signature import SIGNATURE, is_signed, refuse_unsigned, save_signed
from swin_mm.data.video import VideoWriter, is_video, read_frames
from swin_mm.errors import UserError, some
from swin_mm.files import atomic_write, digest, file_digest
from swin_mm.inference import tables
from swin_mm.inference.inputs import File
from swin_mm.inference.results import LabelMap, Result
from swin_mm.visuals.overlay import Parts

_DETECTIONS, _PICTURE, _VIDEO = "predictions.json", ".overlay.jpg", ".overlay.mp4"
_MAX_STEM_BYTES = 200  # file systems take names of 255


@dataclass
class _Entry:
    """One input's results. No two inputs share any of the three names."""

    stem: str
    file_name: str
    image_id: int | str
    place: str | None = None  # a digest of the input's path
    content: str | None = None  # and one of its bytes
    model: str | None = None  # None until the run that writes them has ended


class OutFolder:
    """Plans where each of `files` goes, and refuses before anything would be lost or mixed up."""

    def __init__(self, out: Path, files: Sequence[File], model: str, semantic: bool) -> None:
        self.out, self.model, self.semantic = out, model, semantic
        self.detections = self._read_detections()
        self.earlier = self._read_entries()
        self.entries = self._name(files)
        inputs = {file.path.resolve() for file in files}
        for entry in self.entries.values():
            picture, mask = self._outputs(entry)
            for path in (picture, *(_files_of(mask) if semantic else ())):
                if path.exists() and path.resolve() in inputs:
                    raise self._refusal(f"{path} would be overwritten, and it is an input")
                refuse_unsigned(path, "--out")
        self.tables = [tables.COUNTS] if semantic else [*tables.COLUMNS]
        for path in filter(tables.is_foreign, map(out.joinpath, self.tables)):
            raise self._refusal(f"{path} would be overwritten, and swin_mm did not write it so")
        self._refuse_leftovers()

    @contextmanager
    def writing(self, min_score: float | None, draw: Parts) -> Iterator[Callable[[Result], None]]:
        """Gives a function that saves a result. Tables and predictions.json change last."""
        done: dict[str, _Entry] = {}
        redone: set[str] = set()
        filming, videos = ExitStack(), list[VideoWriter]()

        def write(result: Result) -> None:
            assert result.path is not None
            entry, content = self.entries[result.path], file_digest(result.path)
            (overlay, mask), frame = self._outputs(entry), result.frame
            if isinstance(result, LabelMap):
                for stale in _files_of(mask) if frame == 0 else ():
                    stale.unlink()
                result.save_ids(mask if frame is None else mask / f"{frame:06}.png")
                picture = result.draw()
            else:
                assert append is not None
                names: dict[str, Any] = dict(image_id=entry.image_id, file_name=entry.file_name)
                if frame is not None:
                    names |= dict(image_id=f"{entry.stem}/{frame}", frame=frame)
                append(result.to_coco(**names))
                picture, result = result.draw(min_score, draw), result.confident(min_score)
            if not frame:
                filming.close()
            if frame == 0:
                videos[:] = [filming.enter_context(VideoWriter(overlay, SIGNATURE, picture.size))]
            if result.time is None:
                save_signed(picture, overlay)
            else:
                videos[0].add(picture, result.time)
            for name, rows in tables.rows_of(result, entry.file_name).items():
                add_rows[name](rows)
            done[entry.stem] = replace(entry, content=content, model=self.model)
            redone.add(entry.file_name)

        begun = {entry.stem: entry for entry in self.entries.values()}
        self._write_index(self.earlier | begun)
        with ExitStack() as stack:
            append = (
                None if self.semantic else stack.enter_context(_json_list(self.out / _DETECTIONS))
            )
            add_rows = {
                name: stack.enter_context(tables.table(self.out / name, redone))
                for name in self.tables
            }
            with filming:
                yield write
            if append:
                append([found for found in self.detections if found["file_name"] not in redone])
        self._write_index(self.earlier | done)

    def _outputs(self, entry: _Entry) -> tuple[Path, Path]:
        """The overlay, and a segmentor's mask or, for a video, folder of masks."""
        overlay, mask = (_VIDEO, "") if is_video(Path(entry.file_name)) else (_PICTURE, ".png")
        return self.out / f"{entry.stem}{overlay}", self.out / "masks" / f"{entry.stem}{mask}"

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"{cause}. Choose another --out.")

    def _load(self, name: str, keys: set[str]) -> list[dict[str, Any]]:
        """A list of ours, whose entries have at least these keys."""
        if not (path := self.out / name).exists():
            return []
        with suppress(ValueError, AttributeError, RecursionError):
            if type(found := json.loads(path.read_bytes())) is list and all(
                keys <= entry.keys() for entry in found
            ):
                return found
        raise self._refusal(f"{path} would be overwritten, and swin_mm did not write it")

    def _read_detections(self) -> list[dict[str, Any]]:
        with suppress(*[UserError] * self.semantic):  # a segmentor leaves that name alone
            return self._load(_DETECTIONS, {"file_name", "image_id", "category_name", "score"})
        return []

    def _read_entries(self) -> dict[str, _Entry]:
        """The results that are still there, by stem. Those of no known input have no `place`."""
        named = {found["file_name"] for found in self.detections}
        entries = {
            entry.stem: entry
            for entry in (_Entry(**e) for e in self._load(INPUTS_RECORD, {*_Entry.__annotations__}))
            if entry.file_name in named or any(path.exists() for path in self._outputs(entry))
        }
        for picture in self.out.glob(f"*{_PICTURE}"):
            stem = picture.name.removesuffix(_PICTURE)
            if stem not in entries and is_signed(picture):
                entries[stem] = _Entry(stem, "", stem)
        return entries

    def _name(self, files: Sequence[File]) -> dict[Path, _Entry]:
        """An input that has results keeps their names. Others are named by their stems."""
        known = [entry for entry in self.earlier.values() if entry.place]
        by_place = {entry.place: entry for entry in known}
        by_name = {
            n.casefold(): entry for entry in known for n in (entry.stem, f"/{entry.file_name}")
        }
        places = {file.path: digest(os.fsencode(file.path.resolve())) for file in files}
        kept = {path: by_place.pop(place) for path, place in places.items() if place in by_place}
        file_names = _told_apart([file.name for file in files], files, Path.as_posix)
        stems = _unique(_told_apart([file.path.stem for file in files], files, _flattened))
        # COCO's own files are named by their ids.
        everything = {*stems, *self.earlier}
        numbered = len({int(stem) for stem in everything if stem.isdecimal()}) == len(everything)
        entries = {}
        for file, file_name, stem in zip(files, file_names, stems, strict=True):
            entry = kept.get(file.path)
            namesake = by_name.get(stem.casefold()) or by_name.get(f"/{file_name}".casefold())
            if not entry and (entry := namesake):
                is_moved = os.path.isfile(file.path) and entry.content == file_digest(file.path)
                if not is_moved or by_place.pop(entry.place, None) is None:
                    raise self._refusal(
                        f"{self.out} holds the results of another image called {entry.file_name}, "
                        f"which those of {file.path} would replace"
                    )
            entry = entry or _Entry(stem, file_name, int(stem) if numbered else stem)
            entries[file.path] = replace(entry, place=places[file.path], model=None)
        return entries

    def _refuse_leftovers(self) -> None:
        """A folder holds one model's results, so another's must all be replaced."""
        paths = {entry.stem: path for path, entry in self.entries.items()}
        others = [entry for entry in self.earlier.values() if entry.model != self.model]
        left = [e.stem for e in others if e.stem not in paths or not _is_readable(paths[e.stem])]
        named = {entry.file_name for entry in (*self.earlier.values(), *self.entries.values())}
        left += {found["file_name"] for found in self.detections} - named
        if self.semantic:
            left += [_DETECTIONS] * bool(self.detections)
        else:
            masks = (self._outputs(entry)[1] for entry in self.earlier.values())
            left += [f"masks/{path.name}" for path in masks if path.exists()]
        if left:
            raise self._refusal(
                f"{self.out} holds results of another model or of an unfinished run, which would "
                f"be left among the new ones: {some(sorted(left))}"
            )

    def _write_index(self, entries: dict[str, _Entry]) -> None:
        with atomic_write(self.out / INPUTS_RECORD) as file:
            file.write(json.dumps(list(map(asdict, entries.values()))).encode())


def _files_of(path: Path) -> list[Path]:
    return sorted(path.glob("*.png")) if path.is_dir() else [path] * path.exists()


def _is_readable(path: Path) -> bool:
    with suppress(UserError):
        return bool(next(read_frames(path)) if is_video(path) else probe_image(path))
    return False


def _flattened(path: Path) -> str:
    return "_".join(path.parts).replace(".", "_")


def _told_apart(names: list[str], files: Sequence[File], spell: Callable[[Path], str]) -> list[str]:
    """`names`, each repeat replaced by its file's path below the folder that they share."""
    groups = defaultdict(list)
    for i, name in enumerate(names):
        groups[name.casefold()].append(i)  # some file systems ignore case
    for group in (group for group in groups.values() if len(group) > 1):
        paths = [Path(os.path.abspath(files[i].path)) for i in group]
        shared = os.path.commonpath([path.parent for path in paths])
        for i, path in zip(group, paths, strict=True):
            names[i] = spell(path.relative_to(shared))
    return names


def _unique(stems: list[str]) -> list[str]:
    """The stems, cut to a length that fits, with a number after any that then repeats."""
    taken: dict[str, str] = {}
    for stem in stems:
        unique = stem = os.fsdecode(os.fsencode(stem)[:_MAX_STEM_BYTES])
        count = 1
        while unique.casefold() in taken:
            count += 1
            unique = f"{stem}_{count}"
        taken[unique.casefold()] = unique
    return list(taken.values())


@contextmanager
def _json_list(path: Path) -> Iterator[Any]:
    """Gives a function that streams entries into a JSON list, one a line."""
    separator = "\n"

    def append(entries: list[dict[str, Any]]) -> None:
        nonlocal separator
        for entry in entries:
            file.write((separator + json.dumps(entry)).encode())
            separator = ",\n"

    with atomic_write(path) as file:
        file.write(b"[")
        yield append
        file.write(b"\n]\n")
