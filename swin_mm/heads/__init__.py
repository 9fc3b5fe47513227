"""Subclasses of the stock necks and heads: the same parameters and results, less work."""

from swin_mm.heads import detection, segmentation

__all__ = ["detection", "segmentation"]
