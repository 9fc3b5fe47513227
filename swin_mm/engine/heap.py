"""Lets each training or test step on a CPU reuse the memory of the one before.

glibc gives large blocks back to the system once they are freed, and the next step then has every
page mapped and zeroed again. Other C libraries are left alone, and so is a process that a user's
program started, since the settings hold for all of it.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_GLIBC = _LIBC if hasattr(_LIBC, "gnu_get_libc_version") else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's parameters
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Any mallopt stops glibc from raising its two thresholds by itself, so they get its ceilings.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}

is_allowed = False  # set by our commands and tools


def release_freed_memory() -> None:
    """Needed before a fork: the child would hold on to every page that the parent reuses."""
    if _GLIBC and is_allowed:
        _GLIBC.malloc_trim(0)


@contextmanager
def keeping_freed_memory(device: Any) -> Iterator[None]:
    """Keep freed memory during the block, if it computes on a CPU and malloc is not tuned."""
    tuned = "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    if device.type != "cpu" or not (_GLIBC and is_allowed) or tuned:
        yield
        return
    for setting in _KEEPING.items():
        _GLIBC.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            _GLIBC.mallopt(*setting)
        release_freed_memory()
