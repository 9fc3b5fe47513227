"""`swin_mm.check`, which unlike the other verbs needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swin_mm.data import Places, format_summary, inspect_dataset, summarise
from swin_mm.printout import Printout


def check(
    data: Places,
    *,
    out: str | Path | None = None,
    data_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Printout:
    """What the folders hold and what is wrong with them. `error` says why training cannot start.

    `out` is a folder for a sheet of samples. The other keywords are the dataset flags.
    """
    description = inspect_dataset(data, **(data_options or {}), **options)
    if out and description.splits:
        from swin_mm.visuals.sheet import save_sheet  # loads matplotlib

        save_sheet(description, out)
    return Printout(summarise(description), format_summary(description), description.error)
