"""Putting a trained model to work: prediction on any image, tiling and ONNX export."""

from importlib import import_module
from typing import Any

from swin_mm.registry import MODELS

MODELS.declare("swin_mm.inference.onnx.file", "OnnxModel")

_HOMES = {
    "Predictor": "predictor",
    "predict": "outputs",
    "export": "onnx.exporting",
    "Instances": "results",
    "LabelMap": "results",
    "Masks": "results",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
