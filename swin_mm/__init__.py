"""Swin and Shuffle Transformers for detection and segmentation on OpenMMLab.

Importing the package repairs the stock stack and registers our classes. It loads neither
torch nor any model: the names below are imported on first use.
"""

from importlib import import_module
from typing import Any

from swin_mm import openmmlab, registry
from swin_mm.errors import UserError

__version__ = "0.1.0"

_HOMES = {
    "SwinTransformer": "swin_mm.backbones.swin",
    "ShuffleTransformer": "swin_mm.backbones.shuffle",
    "train": "swin_mm.api",
    "test": "swin_mm.api",
    "make_config": "swin_mm.finetune.config",
    "demo": "swin_mm.api",
    "check": "swin_mm.checking",
    "compare": "swin_mm.engine.runs",
    "check_dataset": "swin_mm.data",
    "Predictor": "swin_mm.inference",
    "predict": "swin_mm.inference",
    "export": "swin_mm.inference",
}
__all__ = ["UserError", "openmmlab", "registry", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'swin_mm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
