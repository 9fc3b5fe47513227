"""Fetch a checkpoint, open it as data, recognise its layout, and load it whole or not at all."""

from swin_mm.weights.checkpoint import dataset_meta, read_checkpoint, stamp
from swin_mm.weights.loading import is_backbone_only, load_weights
from swin_mm.weights.stored_config import stored_config

__all__ = [
    "dataset_meta",
    "is_backbone_only",
    "load_weights",
    "read_checkpoint",
    "stamp",
    "stored_config",
]
