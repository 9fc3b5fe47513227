"""How a run ends early: on a signal, or for want of memory or disk."""

import errno
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from swin_mm.errors import UserError

SIGNALS = (signal.SIGINT, signal.SIGTERM)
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
                for number in SIGNALS:
                    restore.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    def _receive(self, number: int, _frame: Any) -> None:
        if number == self.number == signal.SIGINT:
            raise Interrupted(number)
        self.number = number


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
