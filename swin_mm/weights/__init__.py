"""Fetch a checkpoint, open it as data, recognise its layout, and load it whole or not at all."""

from swin_mm.weights.checkpoint import dataset_meta, min_score, name_of, read_checkpoint, stamp
from swin_mm.weights.loading import class_names, is_backbone_only, load_weights, unwrap
from swin_mm.weights.stored_config import stored_config

__all__ = [
    "class_names",
    "dataset_meta",
    "is_backbone_only",
    "load_weights",
    "min_score",
    "name_of",
    "read_checkpoint",
    "stamp",
    "stored_config",
    "unwrap",
]
