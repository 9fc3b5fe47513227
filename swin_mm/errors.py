"""The error for a user's mistake, and how commands report it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the user's input. The message names the cause and the remedy."""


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
