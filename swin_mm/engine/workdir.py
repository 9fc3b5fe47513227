"""The files of a work directory: one run at a time, and each file whole or absent."""

import errno
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path
from pprint import pformat
from typing import Any, BinaryIO

from swin_mm.engine.distributed import on_main
from swin_mm.errors import UserError
from swin_mm.files import atomic_write, lock_dir
from swin_mm.openmmlab.config import as_literal_text

_CONFIG_HEADER = "# Written by swin_mm whenever this run starts or resumes.\n"
_REPORT_MARK = ".matrix thead th:not(:first-child)"  # in the styles of every report of ours
_RESULTS = "metrics.json", "details.json", "history.json", "scored.json", "time.json"


@contextmanager
def lock_work_dir(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, and refuse it if other people's files are in the way."""

    def claim() -> None:
        folder.mkdir(exist_ok=True)
        release.enter_context(lock_dir(folder, "--work-dir"))
        has_report = _holds(folder / "report.html", _REPORT_MARK)
        is_ours = has_report or saved_config(folder) or _holds(folder / "scored.json", '"digest"')
        names = ["report.html"] * (not has_report) + [*_RESULTS] * (not is_ours)
        if taken := [name for name in names if (folder / name).exists()]:
            raise UserError(
                f"{folder / taken[0]} would be overwritten, and swin_mm did not write it. Move it "
                "away, or choose another --work-dir"
            )

    with ExitStack() as release:
        on_main(claim)
        yield


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and text.encode() in path.read_bytes()


def saved_config(folder: Path) -> Path | None:
    """The config of the run in `folder`."""
    paths = folder / "config_as_run.py", folder / "config.py"
    return next((path for path in paths if _holds(path, _CONFIG_HEADER)), None)


def folder_for_scores(first: Path, subject: Mapping[str, Any]) -> Path:
    """`first`, or a folder beside it if `first` holds the scores of something else."""
    names = chain([first.name], (f"{first.name}-{number}" for number in count(2)))
    for folder in map(first.with_name, names):
        scored = folder / "scored.json"
        if not (folder / "metrics.json").exists() or (
            _holds(scored, '"digest"')
            and json.loads(scored.read_bytes()).items() >= subject.items()
        ):
            break
    return folder


def checkpoints_in(folder: Path) -> list[Path]:
    """What a training run, ours or stock, has saved in `folder`."""
    patterns = ("last.pth", "best.pth", "best_*.pth", "epoch_*.pth", "iter_*.pth")
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


@contextmanager
def durable_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is on the disk."""
    try:
        with atomic_write(path, sync=True) as file:
            yield file
    except (OSError, RuntimeError) as error:  # torch.save hides an OSError behind its own
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise UserError(
            f"cannot write {path}: {cause.strerror}. What was saved before is intact; "
            f"{'make room on the disk' if full else 'put that right'}, then pass --resume"
        ) from error


def write_text(path: Path, text: str) -> None:
    with durable_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value) + "\n")


def write_config(folder: Path, config: dict[str, Any]) -> None:
    """Write config.py, unless the user has one there. mmengine's own dump is slow, in yapf."""
    name = "config_as_run.py" if (folder / "config.py").exists() else "config.py"
    path, lines = saved_config(folder) or folder / name, [_CONFIG_HEADER]
    for key, value in sorted(config.items()):
        text = pformat(value, width=97 - len(key), sort_dicts=False, compact=True)
        text = text.replace("\n", "\n" + " " * (len(key) + 3))
        lines.append(f"{key} = {value!r}\n" if isinstance(value, str) else f"{key} = {text}\n")
    write_text(path, as_literal_text("".join(lines)))


def copy_file(source: Path, path: Path) -> None:
    with source.open("rb") as original, durable_write(path) as file:
        shutil.copyfileobj(original, file)
