"""What a command prints, as Python's verb of the same name returns it."""

from collections.abc import Mapping, Sequence
from typing import Any


class Printout(dict[str, Any]):
    """The data that `--json` prints. It shows as the text that the command prints without."""

    def __init__(self, data: Mapping[str, Any], text: str, error: str | None = None) -> None:
        super().__init__(data)
        self.text, self.error = text, error

    def __repr__(self) -> str:
        return self.text


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    cells = ([row[0].ljust(first), *map(str.rjust, row[1:], widths, strict=True)] for row in rows)
    return ["   ".join(row).rstrip() for row in cells]


def printable(lines: Sequence[str]) -> str:
    """Names come from files: their control characters must not reach the terminal."""
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in x) for x in lines)
