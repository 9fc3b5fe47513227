"""Runs each contender in a process of its own, so that its peak memory is its own."""

import gc
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    amp: bool = False
    batch: int | None = None  # None: 1 to predict, 2 to train
    scale: float = 1.0  # of each side of the images
    model_size: str = "t"
    attention: str = "auto"
    threads: int = 1
    cpu_time: bool = False
    checkpoint: str | None = None  # these three are for the fine-tuned row
    image: str | None = None
    onnx: str | None = None


class Workload:
    """One contender's work. `name` is "swin_mm", "stock" or a peer."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.settings, self.name, self.device = settings, name, torch.device(settings.device)

    def run(self) -> None:
        raise NotImplementedError

    def output(self) -> Any:
        """What to compare with the other side, or None where the weights are not the same."""
        raise NotImplementedError

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.amp)

    def scaled(self, size: tuple[int, int], factor: float = 1.0) -> tuple[int, int]:
        height, width = (max(2, round(n * factor * self.settings.scale / 32)) * 32 for n in size)
        return height, width

    def seconds(self) -> float:
        clock = time.process_time if self.settings.cpu_time else time.perf_counter
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        start = clock()
        self.run()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return clock() - start

    def peak_mib(self) -> float:
        """The whole process's peak, or on a GPU that of its tensors in the last call."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**20
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / 2 ** (20 if sys.platform == "darwin" else 10)


_workload: Workload | None
_GPU_WARM_UPS = 5
_idle: list[ProcessPoolExecutor] = []


def _create(make: Callable[[Settings, str], Workload], settings: Settings, name: str) -> None:
    global _workload
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # libraries' logs
    torch.set_num_threads(settings.threads)
    _workload = make(settings, name)
    for _ in range(_GPU_WARM_UPS * (settings.device == "cuda")):  # all sides compile at once
        _workload.seconds()


def _clear() -> None:
    global _workload
    _workload = None
    gc.collect()
    torch.cuda.empty_cache()


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_workload, method)(*arguments)


class Contender:
    """A workload in another process. Several can be starting at once.

    On a GPU, where peak memory can be reset, the process then serves the next workload.
    """

    def __init__(
        self, make: Callable[[Settings, str], Workload], settings: Settings, name: str
    ) -> None:
        # A direct child would inherit this process's record of peak memory.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([])
        self.pool = _idle.pop() if _idle else ProcessPoolExecutor(1, context)
        self.reusable = settings.device == "cuda"
        self.started: Future = self.pool.submit(_create, make, settings, name)

    def call(self, method: str, *arguments: Any) -> Any:
        self.started.result()
        return self.pool.submit(_call, method, *arguments).result()

    def close(self) -> None:
        if self.reusable:
            self.pool.submit(_clear).result()
            _idle.append(self.pool)
        else:
            self.pool.shutdown()
