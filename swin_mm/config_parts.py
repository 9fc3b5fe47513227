"""Finding things in a config."""

from collections.abc import Mapping
from typing import Any


def type_name(part: Mapping[str, Any]) -> str:
    """A config part's class name, without its scope."""
    kind = part.get("type", "")
    return getattr(kind, "__name__", kind).rpartition(".")[2]


def each(part: Any) -> list:
    """A config part that may be one, several or none, as a list."""
    return (
        list(part)
        if isinstance(part, list | tuple)
        else []
        if part is None or part == {}
        else [part]
    )


def datasets_in(loader: Mapping[str, Any] | None) -> list[Any]:
    """The configs of a loader's datasets, inside any wrappers."""
    inner = (loader or {}).get("dataset") or (loader or {}).get("datasets")
    parts = (part for part in each(inner) if isinstance(part, Mapping))
    return [dataset for part in parts for dataset in datasets_in(part) or [part]]


def scored_dataset(config: Any) -> Any:
    """The config of the dataset that `test` would score."""
    loader = config.get("test_dataloader") or config.get("val_dataloader")
    return next(iter(datasets_in(loader)), {})
