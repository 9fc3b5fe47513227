"""Subclasses of the stock necks and heads: the same parameters and results, less work."""

from swin_mm.heads import detection, mask2former, segmentation

__all__ = ["detection", "mask2former", "segmentation"]
