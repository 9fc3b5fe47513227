"""Images and their labels at the size at which sheets and reports show them."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from swin_mm.data import geometry, load_image
from swin_mm.visuals.overlay import MIN_SIDE


class Thumbnail:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        image = load_image(path)
        size = image.shape[:2]
        height, width = (max(round(side * MIN_SIDE / max(size)), 1) for side in size)
        self.pixels = np.asarray(Image.fromarray(image).resize((width, height)))
        self.frame = geometry.Frame(size, 1, (height, width))

    def boxes(self, boxes: Sequence[Any]) -> list[Any]:
        return [self.frame.box(box) for box in boxes]

    def masks(self, masks: Sequence[Any]) -> list[np.ndarray | None]:
        """Polygons or RLEs of the whole image, as the thumbnail's pixels."""
        frame = self.frame
        return [
            geometry.decode(geometry.to_rle(frame.mask(mask), frame.target)) if mask else None
            for mask in masks
        ]
