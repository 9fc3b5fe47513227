"""Data workers: how many there are, how they start, and why no signal stops them."""

import gc
import multiprocessing
import multiprocessing.resource_tracker
import os
import pickle
import shutil
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from swin_mm.engine.heap import release_freed_memory
from swin_mm.engine.stopping import SIGNALS, Interrupted, StopRequest
from swin_mm.errors import UserError

_FEWEST, _MOST = 2, 8
_SHARED_BYTES = 128 << 20  # for each worker's batches; a container may have only half of this


def worker_count(device: torch.device) -> int:
    """A CPU needs its cores for the model. A GPU waits for data, so it gets those that are free."""
    if device.type == "cpu":
        return _FEWEST
    room = (os.process_cpu_count() or 1) - 1
    if os.path.isdir("/dev/shm"):
        room = min(room, shutil.disk_usage("/dev/shm").free // _SHARED_BYTES)
    return max(_FEWEST, min(_MOST, room // int(os.getenv("LOCAL_WORLD_SIZE", "1"))))


class _Ours(Dataset):
    """Unpickling this imports swin_mm, which a new process needs to import a stock dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]


def _start_worker(stock: Callable[[int], None] | None, number: int) -> None:
    for each in SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    if stock:
        stock(number)


class Workers:
    """Batches, from workers that start once and are deaf to Ctrl-C and SIGTERM.

    Terminals and schedulers signal every process of a job, and torch raises in the middle of a
    step when a worker dies. Call `close` when done: nothing else can stop them.
    """

    def __init__(
        self, dataset: Any, like: DataLoader, start_method: str, stop: StopRequest, **batching: Any
    ) -> None:
        if start_method not in multiprocessing.get_all_start_methods():
            start_method = "spawn"
        self.start_method, self.stop = start_method, stop
        names = "num_workers", "prefetch_factor", "pin_memory", "timeout"
        self.loader = DataLoader(
            _Ours(dataset),
            worker_init_fn=partial(_start_worker, like.worker_init_fn),
            persistent_workers=like.num_workers > 0,
            multiprocessing_context=start_method if like.num_workers else None,
            **{name: getattr(like, name) for name in names},
            **batching,
        )

    def __iter__(self) -> Iterator[Any]:
        try:
            with ExitStack() as stack:
                if self.loader.num_workers and self.loader._iterator is None:
                    stack.enter_context(self._starting())
                batches = iter(self.loader)
            yield from batches
        except (UserError, FileNotFoundError) as error:
            # torch puts a worker's traceback in front of the message.
            cause = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
            raise UserError(cause) from error
        except OSError, RuntimeError:
            if self.stop.number:  # it reached a worker that had not yet shut its ears
                raise Interrupted(self.stop.number) from None
            raise

    def close(self) -> None:
        batches: Any = self.loader._iterator
        if batches is not None:
            batches._shutdown_workers()
        self.loader._iterator = None

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Forked workers use one thread and none of our pools, which Python's warning is about."""
        release_freed_memory()
        with ExitStack() as restore, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".* use of fork\(\) may lead to deadlocks")
            # A forked worker that collected our garbage would wait for, say, a codec's threads.
            gc.freeze()
            restore.callback(gc.unfreeze)
            parts = self.loader.dataset, self.loader.collate_fn, self.loader.worker_init_fn
            if self.start_method != "fork" and b"__main__" not in pickle.dumps(parts):
                # They would run the user's script again, which need not expect that.
                restore.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
                sys.modules["__main__"] = ModuleType("__main__")
            if self.start_method != "forkserver" and hasattr(signal, "pthread_sigmask"):
                if self.start_method == "spawn":
                    multiprocessing.resource_tracker.ensure_running()  # this would clear the mask
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # workers inherit it
                restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            yield
