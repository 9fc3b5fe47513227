"""Threads and memory for kernels that run outside torch on a CPU."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_CACHE_LINE = 64
_RECYCLED_BYTES, _SPARE_BYTES = 1 << 20, 512 << 20  # the least of one tensor; the most of all
_VIEWS = 256  # of each scratch buffer, kept because making one takes as long as a small kernel
_local = threading.local()
_spare: dict[int, np.ndarray] = {}  # freed buffers, oldest first


@cache
def _openmp_launcher() -> Callable | None:
    """The entry point of the OpenMP runtime that torch is linked to, where it has one."""
    launch = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if launch is not None:
        launch.argtypes = [_Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        launch.restype = None
    return launch


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.process_cpu_count())


def shares_threads() -> bool:
    """Whether `parallel_for` runs on torch's own threads."""
    return _openmp_launcher() is not None


def threads() -> int:
    """How many threads `parallel_for` has here."""
    return 1 if "share" in vars(_local) else torch.get_num_threads()


def parallel_for(kernel: Callable[..., None], count: int, *arguments: Any) -> None:
    """Call `kernel(start, stop, *arguments)` over `range(count)`, on torch's own threads.

    Torch's idle threads spin between operators, so a second pool would fight them for the cores.
    Sharing theirs also honours `torch.set_num_threads` and is as safe to fork as torch is.
    Where theirs are out of reach, as on Windows, a pool of ours stands in.
    The kernel must release the GIL.
    """
    workers = min(threads(), count)
    if workers < 2:
        kernel(0, count, *arguments)
        return
    if not getattr(kernel, "overloads", True):
        kernel(0, 0, *arguments)  # compiles it here, where Ctrl-C reaches the caller at once
    parts = iter(range(workers))
    finished: list[int] = []
    errors: list[BaseException] = []

    def work(_: int) -> None:
        try:
            for part in parts:
                kernel(count * part // workers, count * (part + 1) // workers, *arguments)
                finished.append(part)
        except BaseException as error:  # ctypes would print it and carry on
            errors.append(error)

    if launch := _openmp_launcher():
        launch(_Worker(work), None, workers, 0)
    else:
        helpers = [_pool(os.getpid()).submit(work, 0) for _ in range(workers - 1)]
        work(0)
        wait(helpers)
    if errors or len(finished) < workers:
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


@contextmanager
def recycling() -> Iterator[None]:
    """Let `empty` reuse freed tensors' memory, also that of an earlier call, during the block.

    The system would map and zero each page again, which can take a fifth of a prediction.
    """
    before, _local.recycles = getattr(_local, "recycles", False), True
    try:
        yield
    finally:
        _local.recycles = before


def _spare_memory(size: int) -> np.ndarray:
    """The smallest freed buffer that holds `size` bytes, unless it is over twice as large."""
    fitting = [(len(memory), key) for key, memory in _spare.copy().items() if size <= len(memory)]
    length, key = min(fitting, default=(0, 0))
    memory = _spare.pop(key, None) if length <= 2 * size else None
    return np.empty(size, np.uint8) if memory is None else memory


def _keep(memory: np.ndarray) -> None:
    """Called whenever a tensor dies, in any thread, so it takes no lock."""
    _spare[id(memory)], total = memory, 0
    for key, spare in reversed(_spare.copy().items()):
        if (total := total + len(spare)) > _SPARE_BYTES:
            _spare.pop(key, None)


def release_spare_memory() -> None:
    _spare.clear()


def empty(shape: tuple[int, ...], like: Tensor, *, channels_last: bool = False) -> Tensor:
    """An uninitialised CPU tensor. numpy asks for huge pages, which are far cheaper to touch."""
    size = _bytes(shape, like)
    recycles = size >= _RECYCLED_BYTES and getattr(_local, "recycles", False)
    memory = _spare_memory(size) if recycles else np.empty(size, np.uint8)
    if channels_last:
        array = _aligned(memory, (shape[0], *shape[2:], shape[1]), like).transpose(0, 3, 1, 2)
    else:
        array = _aligned(memory, shape, like)
    if recycles:
        weakref.finalize(array, _keep, memory).atexit = False
    return torch.from_numpy(array)


def scratch(name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Like `empty`, in memory that this thread's next call with the same `name` reuses."""
    memory, views = vars(_local).setdefault("slots", {}).get(name, ((), {}))
    if (view := views.get(key := (shape, like.dtype))) is None:
        if len(memory) < (size := _bytes(shape, like)):
            memory, views = np.empty(size, np.uint8), {}
        if len(views) > _VIEWS:
            views.clear()
        with torch.inference_mode(False):  # a later training step may get this one
            view = views[key] = torch.from_numpy(_aligned(memory, shape, like))
        _local.slots[name] = memory, views
    return view
