"""The error for a user's mistake, and how commands report it."""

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
