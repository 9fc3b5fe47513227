"""Checks that the model, its checkpoint and the data mean the same by each label."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from swin_mm.data import IGNORE
from swin_mm.data.folder import read_json
from swin_mm.errors import UserError, some
from swin_mm.models import find_family
from swin_mm.weights import class_names

_MASKS_LOOKED_AT = 1000


def check_head_classes(model: nn.Module, dataset: Any, config: Any) -> None:
    count = len(class_names(dataset.metainfo))
    if not (config.get("model") and (family := find_family(config))):
        return
    for name, module in model.named_modules():
        outputs = getattr(module, "num_classes", count)
        is_exempt = "_head" not in name or {*name.split(".")} & {*family.classless}
        if count and outputs != count and not is_exempt:
            raise UserError(
                f"model.{name} has num_classes={outputs}, and the data has {count} classes. Set "
                "num_classes in every head, or pass --data, which does so"
            )


def check_same_classes(meta: dict[str, Any], dataset: Any, owner: str) -> None:
    """Refuse to score `dataset` with labels learnt from `meta`, which `owner` names."""
    learnt, scored = class_names(meta), class_names(dataset.metainfo)
    if learnt and scored and learnt != scored:
        pairs = enumerate(zip_longest(learnt, scored))
        label, (ours, theirs) = next((i, pair) for i, pair in pairs if pair[0] != pair[1])
        raise UserError(
            f"the data to score has other classes than {owner}: label {label} is "
            f"{_quoted(theirs)} there, against {_quoted(ours)}. Use data with the same classes, "
            "in the same order, or fine-tune on this data with --weights"
        )


def check_stock_labels(dataset: Any) -> None:
    """Refuse a stock dataset that would train each class on other labels than its own."""
    if hasattr(dataset, "datasets") or hasattr(dataset, "dataset"):  # a wrapper
        for part in getattr(dataset, "datasets", None) or [dataset.dataset]:
            check_stock_labels(part)
        return
    classes = list(class_names(dataset.metainfo))
    is_published = classes == list(class_names(getattr(dataset, "METAINFO", {})))
    if type(dataset).__name__ == "CocoDataset":
        if not (is_published and len(dataset.cat_ids) == len(classes)):
            _check_categories(Path(dataset.ann_file), classes)
    elif hasattr(dataset, "reduce_zero_label") and not (is_published or dataset.label_map):
        _check_mask_values(dataset, len(classes))


def _check_categories(path: Path, classes: list[str]) -> None:
    listed = [category["name"] for category in read_json(path, str(path))["categories"]]
    if unknown := [name for name in classes if name not in listed]:
        raise UserError(
            f"{path} has no class named {some(unknown)}. Its classes are {some(listed)}. "
            "Correct the classes in the dataset's metainfo."
        )
    if (used := [name for name in listed if name in classes]) != classes:
        raise UserError(
            f"CocoDataset numbers the classes as {path} lists them ({some(used)}), so they would "
            "be trained under other names. List them so in metainfo, or pass --data."
        )


def _check_mask_values(dataset: Any, count: int) -> None:
    shift, values = int(bool(dataset.reduce_zero_label)), set[int]()
    for index in np.unique(np.linspace(0, len(dataset) - 1, _MASKS_LOOKED_AT).astype(int)).tolist():
        path = Path(dataset.get_data_info(index).get("seg_map_path") or "")
        if not (path.is_file() and path.suffix.lower() in (".png", ".gif", ".bmp")):
            return
        with Image.open(path) as mask:
            values.update(np.unique(np.asarray(mask)).tolist())
        if {count - 1 + shift} < values - {IGNORE, shift - 1}:  # the last class, and another
            return
    if shift and 0 in values and count not in values:
        raise UserError(
            f"reduce_zero_label=True ignores the value 0 and takes 1 to {count} for the classes, "
            f"but the masks have 0 and no {count}. If 0 is the first class, set it to False, in "
            "the dataset and in LoadAnnotations, or pass --data."
        )
    if len(values - {IGNORE, shift - 1}) < 2 <= count:
        raise UserError(
            f"The masks hold only {some([*map(str, sorted(values))])}, and {IGNORE} is ignored, "
            "so there is nothing to learn. Pass --data, which reads black and white masks."
        )


def _quoted(name: str | None) -> str:
    return "absent" if name is None else repr(name)
