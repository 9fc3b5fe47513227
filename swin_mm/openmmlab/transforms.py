"""Repairs to resizing, and to how the inferencers read a test pipeline."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

_STOCK_NAMES = {"swin_mm.LoadImage": "LoadImageFromFile", "swin_mm.LoadLabelMap": "LoadAnnotations"}


@wrapt.when_imported("mmcv.image.geometric")
@wrapt.when_imported("mmcv.transforms.processing")
@wrapt.when_imported("mmdet.datasets.transforms.transforms")
def _keep_a_pixel(module: ModuleType) -> None:
    """The short side of a thin image is rounded to no pixel at all, which OpenCV refuses."""

    def at_least_one(stock: Callable, _: Any, args: tuple, kwargs: dict) -> tuple[int, ...]:
        return tuple(max(side, 1) for side in stock(*args, **kwargs))

    for name in vars(module).keys() & {"_scale_size", "_fixed_scale_size"}:
        wrapt.wrap_function_wrapper(module, name, at_least_one)


@wrapt.when_imported("mmcv")
def _flip_a_single_pixel(module: ModuleType) -> None:
    """A side of one pixel counts as contiguous once flipped, and torch refuses its stride."""

    def imflip(stock: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
        flipped = stock(*args, **kwargs)
        return flipped.copy() if 1 in flipped.shape[:2] else flipped

    if hasattr(module, "imflip"):
        wrapt.wrap_function_wrapper(module, "imflip", imflip)


def _with_stock_loaders(stock: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
    """They look for the loading steps by name, to replace the one and drop the other."""
    for step in (args[0] if args else kwargs["cfg"]).test_dataloader.dataset.pipeline:
        step["type"] = _STOCK_NAMES.get(step["type"], step["type"])
    return stock(*args, **kwargs)


@wrapt.when_imported("mmdet.apis.det_inferencer")
def _detect(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "DetInferencer._init_pipeline", _with_stock_loaders)


@wrapt.when_imported("mmseg.apis.mmseg_inferencer")
def _segment(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "MMSegInferencer._init_pipeline", _with_stock_loaders)
