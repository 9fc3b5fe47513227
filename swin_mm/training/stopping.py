"""How a run ends early: on a signal, or for want of memory or disk."""

import errno
import multiprocessing
import re
import signal
import threading
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from swin_mm.errors import UserError
from swin_mm.training.heap import release_freed_memory

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|out of memory|bad_alloc")
_STARVED_WORKER = re.compile(r"DataLoader worker .* (Killed|Bus error)|allocate shared memory")


class Interrupted(SystemExit):
    """A run that stopped on a signal. It exits as shells expect, with 128 + the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequest:
    """Holds Ctrl-C and SIGTERM back until the run can save. A second Ctrl-C stops it at once."""

    def __init__(self) -> None:
        self.number = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    restore.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    def _receive(self, number: int, _frame: Any) -> None:
        if number == self.number == signal.SIGINT:
            raise Interrupted(number)
        self.number = number


def shielded(loader: DataLoader, start_method: str) -> Generator[Any]:
    """The loader's batches, from workers that are deaf to Ctrl-C and SIGTERM.

    Terminals and schedulers signal every process of a job, and torch raises in the middle of a
    step when a worker dies. Close the generator when done: nothing else can stop the workers.

    Configs ask for `fork`: such workers start at once, and need no `__main__` guard in a script.
    They use one thread, and none of the parent's pools, which is what Python's warning is about.
    """
    if loader.num_workers:
        release_freed_memory()
        if start_method in multiprocessing.get_all_start_methods():
            loader.multiprocessing_context = loader.multiprocessing_context or start_method
    with ExitStack() as restore, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* use of fork\(\) may lead to deadlocks")
        if hasattr(signal, "pthread_sigmask"):  # workers inherit the mask
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        batches: Any = iter(loader)
    try:
        yield from batches
    except (UserError, FileNotFoundError) as error:
        # torch puts a worker's traceback in front of the message.
        raise UserError(str(error).rpartition(f"{type(error).__name__}: ")[2].strip()) from error
    finally:
        if loader.num_workers:
            batches._shutdown_workers()


@contextmanager
def explaining_shortages() -> Iterator[None]:
    """Report a lack of memory or disk with what helps."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            "the disk is full; make room on it. --resume then continues a run"
        ) from error
    except (MemoryError, RuntimeError) as error:
        if _STARVED_WORKER.search(str(error)):
            raise UserError(
                "a data worker ran out of memory. Lower --size, enlarge /dev/shm, or pass "
                "--cfg-options train_dataloader.num_workers=0 val_dataloader.num_workers=0"
            ) from error
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
            raise UserError(
                "out of memory. Lower --batch-size (in a config, train_dataloader.batch_size) or "
                "--size, or pass --amp or --cfg-options model.backbone.with_cp=True"
            ) from error
        raise
