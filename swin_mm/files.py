"""Writing files whole, locking folders, and knowing a file by its content."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from swin_mm.errors import UserError

_RETRY_SECONDS = 0.1, 0.3, 1, 3


@contextmanager
def atomic_write(path: Path, *, sync: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole; with `sync`, once it is on disk."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file
        if sync:
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """The same for a writer that wants a name."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        for seconds in _RETRY_SECONDS:  # on Windows, a virus scanner may hold either file
            with suppress(PermissionError):
                partial.replace(path)
                return
            time.sleep(seconds)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def lock_dir(folder: Path, flag: str) -> Iterator[None]:
    """Keep our other processes out of `folder`. The system lifts the lock if this one is killed."""
    try:
        lock = FileLock(folder / ".lock", timeout=1).acquire()
    except Timeout:
        raise UserError(
            f"another run is using {folder}; wait for it, or choose another {flag}"
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # filelock notices a file that was removed while it waited
                (folder / ".lock").unlink()


def digest(data: bytes) -> str:
    """Sixteen hexadecimal digits that stand for `data`."""
    return hashlib.sha256(data).hexdigest()[:16]


def file_digest(path: str | os.PathLike[str]) -> str:
    """The `digest` of a file, which is read again only once it has changed."""
    status = os.stat(path)
    return _file_digest(os.fspath(path), status.st_ino, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=1 << 18)
def _file_digest(path: str, *_: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
