"""Checks that the model, its checkpoint and the data mean the same by each label."""

from itertools import zip_longest
from typing import Any

from torch import nn

from swin_mm.errors import UserError
from swin_mm.weights import class_names


def check_head_classes(model: nn.Module, dataset: Any) -> None:
    count = len(class_names(dataset.metainfo))
    for name, module in model.named_modules():
        outputs = getattr(module, "num_classes", count)
        if count and "_head" in name and "rpn_head" not in name and outputs != count:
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


def _quoted(name: str | None) -> str:
    return "absent" if name is None else repr(name)
