"""Threads and memory for kernels that run outside torch on a CPU."""

import ctypes
from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_CACHE_LINE = 64


@cache
def _openmp_launcher() -> Callable | None:
    """The entry point of the OpenMP runtime that torch is linked to, where it has one."""
    launch = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if launch is not None:
        launch.argtypes = [_Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        launch.restype = None
    return launch


def parallel_for(kernel: Callable[..., None], count: int, *arguments: Any) -> None:
    """Call `kernel(start, stop, *arguments)` over `range(count)`, on torch's own threads.

    Torch's idle threads spin between operators, so a second pool would fight them for the cores.
    Sharing theirs also honours `torch.set_num_threads` and is as safe to fork as torch is.
    The kernel must release the GIL.
    """
    threads = min(torch.get_num_threads(), count)
    launch = _openmp_launcher() if threads > 1 else None
    if launch is None:
        kernel(0, count, *arguments)
        return
    kernel(0, 0, *arguments)  # compiles it here, where an error or Ctrl-C reaches the caller
    parts = iter(range(threads))
    finished: list[int] = []
    errors: list[BaseException] = []

    def work(_: int) -> None:
        try:
            for part in parts:
                kernel(count * part // threads, count * (part + 1) // threads, *arguments)
                finished.append(part)
        except BaseException as error:  # ctypes would print it and carry on
            errors.append(error)

    launch(_Worker(work), None, threads, 0)
    if errors or len(finished) < threads:
        raise errors[0] if errors else RuntimeError("A thread was interrupted before it finished.")


def empty(shape: tuple[int, ...], like: Tensor, *, channels_last: bool = False) -> Tensor:
    """An uninitialised CPU tensor. numpy asks for huge pages, which are far cheaper to touch."""
    size = prod(shape) * like.element_size()
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    array = memory[start : start + size].view(f"f{like.element_size()}")
    if channels_last:
        batch, channels, height, width = shape
        return torch.from_numpy(array.reshape(batch, height, width, channels).transpose(0, 3, 1, 2))
    return torch.from_numpy(array.reshape(shape))
