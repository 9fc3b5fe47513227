"""`swin-mm predict`: from files to a folder of pictures and predictions."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from tqdm import tqdm

from swin_mm.errors import UserError, is_barred
from swin_mm.inference.inputs import File, as_iterable, find_files, nothing_in
from swin_mm.inference.loading import ModelName
from swin_mm.inference.predictor import Predictor, is_huge
from swin_mm.inference.results import MIN_SCORE, SIGNATURE, LabelMap, Result

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_MAX_STEM_BYTES = 200  # file systems take names of 255


class _Names(NamedTuple):
    """What one input is called in the outputs; no two inputs share any of these."""

    file_name: str
    image_id: int | str
    picture: Path
    mask: Path


def predict(
    checkpoint: str | Path,
    inputs: Paths,
    out: str | Path,
    *,
    model: ModelName | None = None,
    tile: int | None = None,
    device: str | None = None,
    amp: bool = False,
    min_score: float = MIN_SCORE,
) -> list[str]:
    """Write a picture per image, and `predictions.json` or `masks/<stem>.png`, into `out`.

    Returns one message, already printed, for each input that could not be done; the rest are.
    `min_score` hides weak instances from the pictures only.
    """
    out = Path(out).expanduser()
    files, failures = _gather(inputs, out)
    names = _name_outputs(files, out)
    predictor = Predictor(checkpoint, model, tile=tile, device=device, amp=amp)
    semantic = predictor.task == "semantic"
    _protect(
        [path for each in names.values() for path in [each.picture] + [each.mask] * semantic], files
    )
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)

    def skip(error: UserError) -> None:
        failures.append(str(error))
        progress.write(f"error: {error}", file=sys.stderr)
        progress.update()

    def write(result: Result) -> None:
        assert result.path is not None
        each = names[result.path]
        if isinstance(result, LabelMap):
            result.save_ids(each.mask)
            result.save(each.picture)
        else:
            assert append is not None
            append(result.to_coco(image_id=each.image_id, file_name=each.file_name))
            result.save(each.picture, min_score)
        progress.update()

    try:
        out.mkdir(parents=True, exist_ok=True)
        with (
            nullcontext() if semantic else _json_list(out / "predictions.json") as append,
            tqdm(total=len(names), unit="image", desc="predict") as progress,
            ThreadPoolExecutor(1) as writer,
        ):
            writing: Future | None = None
            for result in predictor.stream(names, on_error=skip):
                if writing:
                    writing.result()  # one at a time, so that a slow disk cannot fill the memory
                writing = writer.submit(write, result)
                if is_huge(result.image):
                    writing.result()
                del result
            if writing:
                writing.result()
    except OSError as error:
        raise UserError(f"Cannot write into {out} ({error}). Choose another --out.") from error
    return failures


def _gather(inputs: Paths, out: Path) -> tuple[list[File], list[str]]:
    """Each input file once, and a message for each input that stands for no file."""
    files: dict[Path, File] = {}
    failures, written = [], out.resolve()
    for source in as_iterable(inputs):
        if not isinstance(source, str | os.PathLike):
            raise UserError("`predict` takes paths. For images in memory use `swin_mm.Predictor`.")
        found = [
            file
            for file in find_files(source)
            # A rerun into the input folder must not take its own pictures for photos.
            if not (
                file.listed and file.path.resolve().is_relative_to(written) and _is_ours(file.path)
            )
        ]
        if not found:
            failures.append(nothing_in(source))
        elif not (found[0].listed or found[0].path.exists() or is_barred(found[0].path)):
            failures.append(f"{source} does not exist. Check the path.")
        else:
            for file in found:
                files.setdefault(Path(os.path.abspath(file.path)), file)
    if not files:
        raise UserError("\n".join(failures) or "Give at least one image, folder or glob.")
    return list(files.values()), failures


def _name_outputs(files: Sequence[File], out: Path) -> dict[Path, _Names]:
    """Names from the stems; inputs that share one are told apart by their folder and suffix."""
    file_names = _told_apart([file.name for file in files], files, Path.as_posix)
    stems = _told_apart(
        [file.path.stem for file in files],
        files,
        lambda path: "_".join(path.parts).replace(".", "_"),
    )
    # COCO's own files are named by their ids.
    numbers = [int(stem) for stem in stems if stem.isdecimal()]
    numbered = len(set(numbers)) == len(stems)
    names, taken = {}, set()
    for file, file_name, stem in zip(files, file_names, stems, strict=True):
        unique, count = os.fsdecode(os.fsencode(stem)[:_MAX_STEM_BYTES]), 1
        stem = unique
        while unique.casefold() in taken:
            count += 1
            unique = f"{stem}_{count}"
        taken.add(unique.casefold())
        image_id = int(unique) if numbered else unique
        names[file.path] = _Names(
            file_name, image_id, out / f"{unique}.overlay.jpg", out / "masks" / f"{unique}.png"
        )
    return names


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


def _protect(outputs: Sequence[Path], files: Sequence[File]) -> None:
    """Earlier predictions may be replaced. Inputs and other images, such as true masks, may not."""
    inputs = {file.path.resolve() for file in files}
    for path in outputs:
        if path.exists() and (path.resolve() in inputs or not _is_ours(path)):
            why = "an input" if path.resolve() in inputs else "not an earlier prediction"
            raise UserError(f"{path} would be overwritten, and it is {why}. Choose another --out.")


def _is_ours(path: Path) -> bool:
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            return image.info.get("comment") in (SIGNATURE, SIGNATURE.encode())
    except OSError, ValueError, Image.DecompressionBombError:
        return False


@contextmanager
def _json_list(path: Path) -> Iterator[Callable[[list[dict[str, Any]]], None]]:
    """Stream a JSON list, an entry a line. It gets its name only once it is complete."""
    partial, separator = path.with_name(f"{path.name}.partial"), "\n"

    def append(entries: list[dict[str, Any]]) -> None:
        nonlocal separator
        for entry in entries:
            file.write(separator + json.dumps(entry))
            separator = ",\n"

    with partial.open("w", encoding="utf-8") as file:
        file.write("[")
        yield append
        file.write("\n]\n")
    partial.replace(path)
