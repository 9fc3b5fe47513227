"""counts.csv and objects.csv."""

import csv
import io
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from swin_mm.files import atomic_write
from swin_mm.inference.results import Instances, Result

COUNTS, OBJECTS = "counts.csv", "objects.csv"
COLUMNS = {
    COUNTS: ["file_name", "frame", "class", "count", "area"],
    OBJECTS: ["file_name", "frame", "class", "score", "x", "y", "width", "height", "area"],
}

type Rows = Iterable[list[Any]]


def as_text(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def rows_of(result: Result, file_name: str) -> dict[str, Rows]:
    """Each table's rows for a label map, or for the instances that are to be counted."""
    start, names = [as_text(file_name), result.frame], list(map(as_text, result.classes))
    areas = result.areas
    if not isinstance(result, Instances):
        return {COUNTS: [[*start, name, None, n] for name, n in zip(names, areas, strict=True)]}
    totals = (np.bincount(result.labels, x, len(names)).astype(int) for x in (None, areas))
    boxes = np.hstack([result.boxes[:, :2], result.boxes[:, 2:] - result.boxes[:, :2]])
    objects = zip(result.labels, result.scores, boxes, areas, strict=True)
    return {
        COUNTS: [[*start, *cells] for cells in zip(names, *totals, strict=True)],
        OBJECTS: (
            [*start, names[label], f"{score:.4f}", *(f"{side:.1f}" for side in box), area]
            for label, score, box, area in objects
        ),
    }


def is_foreign(path: Path) -> bool:
    """Whether someone else's file has the name of one of our tables."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        return file.readline().strip() != ",".join(COLUMNS[path.name]).encode()


@contextmanager
def table(path: Path, redone: Collection[str]) -> Iterator[Callable[[Rows], None]]:
    """Gives a function that adds rows. The earlier rows of files not `redone` by then follow."""
    settings: dict[str, Any] = dict(encoding="utf-8", errors="surrogateescape", newline="")
    with atomic_write(path) as file, io.TextIOWrapper(file, **settings) as text:
        writer = csv.writer(text)
        writer.writerow(COLUMNS[path.name])
        yield writer.writerows
        if path.exists():
            with path.open(**settings) as earlier:
                gone, rows = set(map(as_text, redone)), csv.reader(earlier)
                next(rows)
                writer.writerows(row for row in rows if row and row[0] not in gone)
