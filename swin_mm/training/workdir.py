"""The files of a work directory: one run at a time, and each file whole or absent."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pprint import pformat
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from swin_mm.errors import UserError
from swin_mm.training.distributed import on_main

_CONFIG_HEADER = "# Written by swin_mm whenever this run starts or resumes.\n"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The system lifts the lock if this one is killed."""

    def claim() -> None:
        try:
            release.enter_context(FileLock(folder / ".lock", timeout=1))
        except Timeout:
            raise UserError(
                f"another run is using {folder}; wait for it, or choose another --work-dir"
            ) from None

    with ExitStack() as release:
        on_main(claim)
        yield


def checkpoints_in(folder: Path) -> list[Path]:
    """What a training run, ours or stock, has saved in `folder`."""
    patterns = ("last.pth", "best.pth", "best_*.pth", "epoch_*.pth", "iter_*.pth")
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save hides an OSError behind its own
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise UserError(
            f"cannot write {path}: {cause.strerror}. What was saved before is intact; "
            f"{'make room on the disk' if full else 'put that right'}, then pass --resume"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value) + "\n")


def write_config(folder: Path, config: dict[str, Any]) -> None:
    """Write config.py, unless the user has one there. mmengine's own dump is slow, in yapf."""
    path, lines = folder / "config.py", [_CONFIG_HEADER]
    if path.exists() and not path.read_bytes().startswith(_CONFIG_HEADER.encode()):
        path = folder / "config_as_run.py"
    for key, value in sorted(config.items()):
        text = pformat(value, width=97 - len(key), sort_dicts=False, compact=True)
        text = text.replace("\n", "\n" + " " * (len(key) + 3))
        lines.append(f"{key} = {value!r}\n" if isinstance(value, str) else f"{key} = {text}\n")
    write_text(path, "".join(lines))


def copy_file(source: Path, path: Path) -> None:
    with source.open("rb") as original, replacing(path) as file:
        shutil.copyfileobj(original, file)
