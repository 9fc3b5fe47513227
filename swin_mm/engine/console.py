"""What the console shows: progress bars, warnings and a few lines. The log file has the rest."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.dist import is_main_process
from tqdm import tqdm

# mmengine's warnings about nothing that a user did or can change.
_NOISE = (
    "will be deprecated in future",
    "is the alias of",
    "The prefix is not set",
    "is skipped since its requires_grad",
    "init_weights of",
)


class Console(logging.Handler):
    """Prints warnings above the progress bar, and other records only inside `aloud`."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING if is_main_process() else logging.ERROR)
        self.warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno == logging.WARNING:
            if message in self.warned or any(noise in message for noise in _NOISE):
                return
            self.warned.add(message)
            message = f"warning: {message}"
        tqdm.write(message)
        sys.stdout.flush()

    @contextmanager
    def aloud(self) -> Iterator[None]:
        level = self.level
        self.setLevel(logging.INFO if is_main_process() else level)
        try:
            yield
        finally:
            self.setLevel(level)


def progress_bar(description: str, *, nested: bool = False, **options: Any) -> tqdm:
    """A bar in the first process. A file gets few redraws, and no bar within a bar."""
    live = sys.stderr.isatty()
    seconds = 0.1 if live else 30
    return tqdm(
        desc=description,
        disable=not is_main_process() or (nested and not live),
        leave=not nested,
        mininterval=seconds,
        maxinterval=max(seconds, 10),
        dynamic_ncols=True,
        **options,
    )


def format_scores(scores: dict[str, float | None]) -> str:
    """The headline scores. COCO's are -1 where the data has nothing to score."""
    headline = {k: v for k, v in scores.items() if not k.endswith(("_s", "_m", "_l", "_75"))}
    return "  ".join(
        f"{name} {'n/a' if value in (None, -1) else f'{value:.4g}'}"
        for name, value in headline.items()
    )
