"""`swin-mm predict`: from files to a folder of pictures and predictions."""

import os
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from tqdm import tqdm

from swin_mm.data.video import is_video
from swin_mm.errors import UserError, is_barred
from swin_mm.files import lock_dir
from swin_mm.inference.inputs import File, as_iterable, find_files, nothing_in
from swin_mm.inference.labelling import FORMATS, LabelFolder
from swin_mm.inference.loading import ModelName
from swin_mm.inference.out_folder import OutFolder
from swin_mm.inference.predictor import Predictor, is_huge
from swin_mm.inference.results import Instances, Result
from swin_mm.visuals.overlay import Parts, parse_parts

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def predict(
    checkpoint: str | Path,
    inputs: Paths,
    out: str | Path,
    *,
    model: ModelName | None = None,
    tile: int | str | None = None,
    device: str | None = None,
    amp: bool = False,
    min_score: float | None = None,
    draw: Parts = None,
    labels: str | None = None,
) -> list[str]:
    """Write overlays, counts, and `predictions.json` or `masks/<stem>.png` into `out`.

    Returns one message, already printed, for each input that could not be done; the rest are.
    `min_score`, by default the checkpoint's, applies to all but `predictions.json`.
    `labels` is the format of a dataset to write into `out`/labels.
    """
    if min_score is not None and not 0 <= min_score <= 1:
        raise UserError(f"--min-score is from 0 to 1, not {min_score}.")
    if labels not in (None, *FORMATS):
        raise UserError(f"--labels takes {', '.join(FORMATS)}, not {labels!r}.")
    draw = draw and sorted(parse_parts(draw))
    out = Path(out).expanduser()
    files, failures = _gather(inputs)
    predictor = Predictor(checkpoint, model, tile=tile, device=device, amp=amp)
    try:
        out.mkdir(parents=True, exist_ok=True)
        with lock_dir(out, "--out"):
            folder = OutFolder(out, files, predictor.identity, predictor.task == "semantic")
            stems = [entry.stem for entry in folder.entries.values()]
            dataset = LabelFolder(out / "labels", labels, predictor, stems) if labels else None
            for failure in failures:
                print(f"error: {failure}", file=sys.stderr)
            return failures + _fill(folder, dataset, predictor, min_score, draw)
    except OSError as error:
        raise UserError(f"Cannot write into {out} ({error}). Choose another --out.") from error


def _fill(
    folder: OutFolder,
    dataset: LabelFolder | None,
    predictor: Predictor,
    min_score: float | None,
    draw: Parts,
) -> list[str]:
    failures = []

    def skip(error: UserError) -> None:
        failures.append(str(error))
        progress.write(f"error: {error}", file=sys.stderr)
        progress.update()

    def write(result: Result) -> None:
        save(result)
        if label and result.path:
            kept = result.confident(min_score) if isinstance(result, Instances) else result
            label(kept, folder.entries[result.path].stem)

    total = None if any(map(is_video, folder.entries)) else len(folder.entries)
    with (
        dataset.writing() if dataset else nullcontext() as label,
        folder.writing(min_score, draw) as save,
        tqdm(total=total, unit="image", desc="predict") as progress,
        ThreadPoolExecutor(1) as writer,
    ):
        writing: Future | None = None
        for result in predictor.stream(folder.entries, on_error=skip):
            if writing:
                writing.result()  # one at a time, so that a slow disk cannot fill the memory
            writing = writer.submit(write, result)
            if is_huge(result.image):
                writing.result()
            del result
            progress.update()
        if writing:
            writing.result()
    return failures


def _gather(inputs: Paths) -> tuple[list[File], list[str]]:
    """Each input file once, and a message for each input that stands for no file."""
    files: dict[Path, File] = {}
    failures = []
    for source in as_iterable(inputs):
        if not isinstance(source, str | os.PathLike):
            raise UserError("`predict` takes paths. For images in memory use `swin_mm.Predictor`.")
        if not (found := find_files(source)):
            failures.append(nothing_in(source))
        elif not (found[0].listed or found[0].path.exists() or is_barred(found[0].path)):
            failures.append(f"{source} does not exist. Check the path.")
        else:
            for file in found:
                files.setdefault(Path(os.path.abspath(file.path)), file)
    if not files:
        raise UserError("\n".join(failures) or "Give at least one image, folder or glob.")
    return list(files.values()), failures
