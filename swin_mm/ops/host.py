"""Threads and memory for kernels that run outside torch on a CPU."""

import ctypes
import threading
from collections.abc import Callable, Hashable
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_CACHE_LINE = 64
_local = threading.local()


@cache
def _openmp_launcher() -> Callable | None:
    """The entry point of the OpenMP runtime that torch is linked to, where it has one."""
    launch = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if launch is not None:
        launch.argtypes = [_Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        launch.restype = None
    return launch


def shares_threads() -> bool:
    """Whether `parallel_for` can use more than the calling thread."""
    return _openmp_launcher() is not None


def parallel_for(kernel: Callable[..., None], count: int, *arguments: Any) -> None:
    """Call `kernel(start, stop, *arguments)` over `range(count)`, on torch's own threads.

    Torch's idle threads spin between operators, so a second pool would fight them for the cores.
    Sharing theirs also honours `torch.set_num_threads` and is as safe to fork as torch is.
    The kernel must release the GIL.
    """
    threads = 1 if "share" in vars(_local) else min(torch.get_num_threads(), count)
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


def in_shares[Result](work: Callable[[int], Result], shares: int) -> list[Result]:
    """`work(share)` for each share at once, without gradients. Its operators get one thread each.

    A share keeps its data in one core's cache, and waits for no other between operators.
    """
    if shares == 1:
        return [work(0)]
    memories, inference = vars(_local).setdefault("shares", {}), torch.is_inference_mode_enabled()
    results: dict[int, Result] = {}

    def run(start: int, stop: int) -> None:
        own = vars(_local).copy()  # the other threads' locals do not outlive this call
        try:
            with torch.inference_mode(inference), torch.no_grad():
                for share in range(start, stop):
                    vars(_local).update(share=share, slots=memories.setdefault(share, {}))
                    results[share] = work(share)
        finally:
            vars(_local).clear()
            vars(_local).update(own)

    parallel_for(run, shares)
    return [results[share] for share in range(shares)]


def pixels(x: Tensor) -> np.ndarray:
    """(N, C, H, W) -> (N, H, W, C), sharing the memory of a channels-last tensor."""
    return x.detach().permute(0, 2, 3, 1).contiguous().numpy()


def _aligned(memory: np.ndarray, shape: tuple[int, ...], like: Tensor) -> np.ndarray:
    start = -memory.ctypes.data % _CACHE_LINE
    return np.ndarray(shape, f"f{like.element_size()}", memory, start)


def _bytes(shape: tuple[int, ...], like: Tensor) -> int:
    return prod(shape) * like.element_size() + _CACHE_LINE


def empty(shape: tuple[int, ...], like: Tensor, *, channels_last: bool = False) -> Tensor:
    """An uninitialised CPU tensor. numpy asks for huge pages, which are far cheaper to touch."""
    memory = np.empty(_bytes(shape, like), np.uint8)
    if not channels_last:
        return torch.from_numpy(_aligned(memory, shape, like))
    array = _aligned(memory, (shape[0], *shape[2:], shape[1]), like)
    return torch.from_numpy(array.transpose(0, 3, 1, 2))


def scratch(slot: Hashable, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Like `empty`, in memory that this thread's next call with the same `slot` reuses."""
    slots, size = vars(_local).setdefault("slots", {}), _bytes(shape, like)
    if len(slots.get(slot, ())) < size:
        slots[slot] = np.empty(size, np.uint8)
    return torch.from_numpy(_aligned(slots[slot], shape, like))
