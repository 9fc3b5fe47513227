"""Images and datasets: one reader per format, one description, checks, mmengine datasets."""

from swin_mm.data.images import IMAGE_SUFFIXES, MAX_PIXELS, load_image

__all__ = ["IMAGE_SUFFIXES", "MAX_PIXELS", "load_image"]
