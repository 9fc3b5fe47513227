"""What a checkpoint holds: weights, class names and, in ours, a format version and the config."""

import json
import os
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from swin_mm.config_parts import datasets_in
from swin_mm.errors import UserError
from swin_mm.weights.download import fetch
from swin_mm.weights.unpickle import open_file

FORMAT_VERSION = 2
_WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "module", "state_dict_ema", "model_ema")

Source = str | os.PathLike[str]


class Checkpoint(dict[str, Any]):
    """A checkpoint's contents, which remember where they came from for messages' sake."""

    def __init__(self, contents: Mapping[str, Any], source: Source) -> None:
        super().__init__(contents)
        vars(self).update(getattr(contents, "__dict__", {}))  # a bare state_dict's `_metadata`
        self.source = os.fspath(source)

    def __reduce__(self) -> tuple:
        return OrderedDict, (list(self.items()),)  # saved again, it must still open without us


def name_of(checkpoint: Any) -> str:
    """What to call a checkpoint at the start of a message."""
    return checkpoint.source if isinstance(checkpoint, Checkpoint) else "The checkpoint"


def open_checkpoint(source: Source, map_location: Any = "cpu") -> Any:
    """Fetch and open `source`, leaving its contents arranged as they were saved."""
    path = fetch(source)
    contents = open_file(path, map_location)
    if not isinstance(contents, dict):
        return contents
    if "decode_head.classifier.weight" in contents:
        contents = {
            "state_dict": contents,
            "meta": _transformers_meta(path.with_name("config.json")),
        }
    return Checkpoint(contents, source)


def read_checkpoint(source: Source | Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint with tensors under `state_dict`, a `meta` dict, and whatever else it holds.

    `source` is a path, a URL, a Hugging Face id, one of mmengine's addresses such as
    `torchvision://swin_t.default`, or a checkpoint that is already in memory. Nothing in the file
    is run.
    """
    if isinstance(source, Mapping):
        contents, name = source, name_of(source)
    else:
        name = os.fspath(source)
        contents = (
            _open_by_mmengine(name)
            if re.match(r"(?!https?:|hf:)[\w:-]+://", name)
            else open_checkpoint(source)
        )
    checkpoint = Checkpoint(contents if isinstance(contents, Mapping) else {}, name)
    key = next((key for key in _WEIGHT_KEYS if isinstance(checkpoint.get(key), Mapping)), None)
    weights = _tensors(checkpoint.pop(key) if key else checkpoint)
    if not weights:
        raise UserError(f"{name} holds no model weights. Check that it is the file you meant.")
    if key is None:
        checkpoint.clear()
    checkpoint["state_dict"] = weights
    if not isinstance(checkpoint.get("meta"), dict):
        checkpoint["meta"] = {}
    stamp_of(checkpoint)
    return checkpoint


def stamp(meta: dict[str, Any], config: Any) -> None:
    """Add the format version, and `config` (a dict or a Config) as plain data, to `meta`."""
    meta["swin_mm"] = {"format": FORMAT_VERSION, "config": _plain(config)}


def stamp_of(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """What `stamp` wrote, unvetted, or None for other people's files."""
    found = checkpoint.get("meta", {}).get("swin_mm")
    if found is None:
        return None
    version = found.get("format") if isinstance(found, dict) else None
    if type(version) is not int or version < 1:
        raise UserError(f"{name_of(checkpoint)} has a damaged format version. Get the file again.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{name_of(checkpoint)} is in checkpoint format {version}, and this swin_mm reads up "
            f"to {FORMAT_VERSION}. Upgrade swin_mm."
        )
    if version == 1 and isinstance(found.get("config"), dict):
        _from_format_1(found["config"])
    return found


def _from_format_1(config: dict[str, Any]) -> None:
    """Say what format 1 left unsaid. Without `bands`, each image is scaled by its own values."""
    loaders = (config.get(f"{split}_dataloader") for split in ("val", "test"))
    for dataset in (
        one for loader in loaders if isinstance(loader, dict) for one in datasets_in(loader)
    ):
        if dataset.get("type") == "swin_mm.SemanticDataset":
            dataset["options"] = {"mask_values": "classes", **(dataset.get("options") or {})}
        elif dataset.get("type") == "swin_mm.InstanceDataset":
            config.setdefault("uncapped", True)


def min_score(checkpoint: Mapping[str, Any]) -> float | None:
    """The score from which a detector's objects had their best F1 in validation, if it is known."""
    value = checkpoint.get("meta", {}).get("min_score")
    return value if isinstance(value, float) and 0 <= value <= 1 else None


def dataset_meta(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """`classes`, `class_ids`, `palette` and the like, as far as the checkpoint has them."""
    meta = checkpoint.get("meta", {})
    stored = meta.get("dataset_meta")
    if not isinstance(stored, dict):  # mmdet 2 and mmseg 0
        stored = {key: meta.get(key) for key in ("CLASSES", "PALETTE")}
    found = {str(key).lower(): _plain(value) for key, value in stored.items() if value is not None}
    if isinstance(found.get("classes"), str):  # ("balloon") in a config, without its comma
        found["classes"] = (found["classes"],)
    classes = found.get("classes", ())
    if not isinstance(classes, list | tuple) or not all(
        isinstance(name, str | int) for name in classes
    ):
        raise UserError(f"{name_of(checkpoint)} has damaged class names. Get the file again.")
    if classes:
        found["classes"] = type(classes)(map(str, classes))
    return found


def _open_by_mmengine(address: str) -> Any:
    from mmengine.runner import CheckpointLoader

    try:
        return CheckpointLoader.load_checkpoint(address, map_location="cpu", logger="silent")
    except KeyError as error:
        raise UserError(
            f"mmengine knows no weights called {address}. Give their URL or a file's path."
        ) from error


def _transformers_meta(config: Path) -> dict[str, Any]:
    """transformers keeps a model's class names beside its weights."""
    if not config.is_file():
        return {}
    try:
        names = json.loads(config.read_bytes()).get("id2label", {})
        return (
            {"dataset_meta": {"classes": [names[str(label)] for label in range(len(names))]}}
            if names
            else {}
        )
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise UserError(
            f"Cannot read the class names (id2label) in {config}. Get the file again."
        ) from error


def _tensors(entries: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The tensors in `entries`, less the prefixes of DistributedDataParallel and torch.compile."""
    return {
        re.sub(r"^(module\.)+|_orig_mod\.", "", key): torch.as_tensor(value)
        for key, value in entries.items()
        if isinstance(key, str)
        and (
            isinstance(value, torch.Tensor)
            or (isinstance(value, np.ndarray) and value.dtype.kind in "bif")
        )
    }


def _plain(value: Any) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` accepts."""
    if hasattr(value, "to_dict") and not isinstance(value, type):
        value = value.to_dict()
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if value is None or type(value) in (bool, int, float):
        return value
    return value.__name__ if isinstance(value, type) else str(value)
