"""The error for a user's mistake, and how commands report it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the user's input. The message names the cause and the remedy."""


@contextmanager
def reporting() -> Iterator[None]:
    """Turn a `UserError` into one message and a non-zero exit, with no traceback."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
