"""Repairs to mmseg's loss."""

from functools import wraps
from inspect import signature
from types import ModuleType
from typing import Any

import wrapt


@wrapt.when_imported("mmseg.models.losses.cross_entropy_loss")
def _weigh_classes_around_ignored_pixels(module: ModuleType) -> None:
    """The weighted mean indexes `class_weight` with the ignore label, so padding crashes it."""

    stock = module.cross_entropy

    @wraps(stock)  # a plain function: losses hold it, and models are copied and pickled
    def cross_entropy(*args: Any, **kwargs: Any) -> Any:
        call = signature(stock).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        unset = given["reduction"] == "mean" and given["avg_factor"] is None
        if unset and given["class_weight"] is not None:
            labels = given["label"]
            counted = labels[labels != given["ignore_index"]]
            given["avg_factor"] = given["class_weight"][counted].sum()
        return stock(**given)

    vars(module)["cross_entropy"] = cross_entropy
