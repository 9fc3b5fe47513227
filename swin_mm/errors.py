"""The error for a user's mistake, and how commands report it."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_NAMES_SHOWN = 10


class UserError(Exception):
    """A mistake in the user's input. The message names the cause and the remedy."""


def some(names: Sequence[str]) -> str:
    """The first few of a list, for a message."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def is_barred(path: str | os.PathLike[str]) -> bool:
    """Whether a folder above `path` may not be entered. `exists` and `is_dir` then say False."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return False


def require_access(path: str | os.PathLike[str]) -> None:
    if is_barred(path):
        raise UserError(f"{path} cannot be read (Permission denied). Check its folder's mode.")


@contextmanager
def reporting() -> Iterator[None]:
    """Turn a `UserError` or an unusable path into one message and a non-zero exit."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except (PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        sys.exit(f"error: cannot use {error.filename}: {error.strerror}. Choose another path.")
    except KeyboardInterrupt:
        sys.exit(130)
