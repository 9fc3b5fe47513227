"""Images and their labels at the size at which sheets and reports show them."""

import os
from collections.abc import Sequence
from typing import Any

import cv2

from swin_mm.data import geometry
from swin_mm.data.bands import preview, to_rgb
from swin_mm.data.images import read_pixels
from swin_mm.errors import UserError
from swin_mm.ops.rle import MaskCrop
from swin_mm.visuals.overlay import MIN_SIDE


class Thumbnail:
    """Of an image file, or of a `region` of it."""

    def __init__(self, path: str | os.PathLike[str], region: Sequence[int] | None = None) -> None:
        stored = read_pixels(path)
        if region:
            stored = stored._replace(values=geometry.inside(stored.values, region))
        try:
            image = to_rgb(stored)
        except UserError:  # it has other bands
            image = preview(stored)
        self.size = image.shape[0], image.shape[1]
        height, width = (max(round(side * MIN_SIDE / max(self.size)), 1) for side in self.size)
        self.pixels = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        self.frame = geometry.Frame(self.size, 1, (height, width))

    def boxes(self, boxes: Sequence[Any]) -> list[Any]:
        return [self.frame.box(box) for box in boxes]

    def masks(self, masks: Sequence[Any]) -> list[MaskCrop | None]:
        """Polygons or RLEs of the whole image, as the thumbnail's pixels."""
        place = self.size, (0, 0, self.size[1], self.size[0]), self.frame.target
        return [geometry.crop_resized(mask, *place) if mask else None for mask in masks]
