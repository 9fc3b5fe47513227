"""Masks as crops, and COCO's run lengths of them, in time that follows the object's area."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools import mask as coco_mask


class MaskCrop(NamedTuple):
    """The part of an image's mask outside which it is empty."""

    left: int
    top: int
    pixels: np.ndarray  # (h, w) bool

    def within(self, window: Sequence[int]) -> MaskCrop:
        """Its part inside (left, top, right, bottom), in the window's coordinates."""
        left, top, right, bottom = window
        x, y = self.left - left, self.top - top
        rows = slice(max(-y, 0), max(bottom - self.top, 0))
        columns = slice(max(-x, 0), max(right - self.left, 0))
        pixels = self.pixels[rows, columns]
        return MaskCrop(max(x, 0), max(y, 0), pixels if pixels.size else pixels[:0, :0])

    def region(self, canvas: Any) -> Any:
        """The part of an image that it covers."""
        return canvas[self.top :, self.left :][: self.pixels.shape[0], : self.pixels.shape[1]]

    @property
    def box(self) -> tuple[int, int, int, int]:
        """(left, top, right, bottom) of its pixels, with no area if there are none."""
        x, y, width, height = _bounds(self.pixels)
        return self.left + x, self.top + y, self.left + x + width, self.top + y + height


def _bounds(mask: np.ndarray) -> Sequence[int]:
    return cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8)) if mask.size else (0,) * 4


def crop_of(mask: np.ndarray) -> MaskCrop:
    """The part of a whole (H, W) boolean mask that holds all of its pixels."""
    left, top, width, height = _bounds(mask)
    return MaskCrop(left, top, mask[top : top + height, left : left + width].copy())


def encode_mask(crop: MaskCrop, size: Sequence[int]) -> dict[str, Any]:
    """COCO's compressed run lengths of the whole image's mask, ready for JSON."""
    left, top, pixels = crop
    height, width = map(int, size)
    # Runs go down the columns. With an empty pixel at both ends of each, changes come in pairs.
    columns = np.zeros((pixels.shape[1], pixels.shape[0] + 2), bool)
    columns[:, 1:-1] = pixels.T
    x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), pixels.shape[0] + 1)
    changes, repeats = np.unique((left + x) * height + top + y, return_counts=True)
    # A run that ends one column and starts the next is one run; none starts past the last pixel.
    changes = changes[(repeats == 1) & (changes < height * width)]
    runs = {"size": [height, width], "counts": np.diff(changes, prepend=0, append=height * width)}
    return runs | {"counts": coco_mask.frPyObjects(runs, height, width)["counts"].decode()}


def decode_mask(rle: dict[str, Any]) -> MaskCrop:
    """The reverse of `encode_mask`."""
    # The text holds each run less the one two before, in signed groups of five bits.
    codes = np.frombuffer(rle["counts"].encode(), np.uint8).astype(np.int64) - ord("0")
    last = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(last, prepend=-1)
    shifts = 5 * (np.arange(len(codes)) - np.repeat(last - lengths + 1, lengths))
    runs = np.add.reduceat((codes & 31) << shifts, last - lengths + 1)
    runs -= (codes[last] & 16) << (shifts[last] + 1)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()

    spans = runs.cumsum()[: len(runs) // 2 * 2].reshape(-1, 2) - (0, 1)  # first and last pixels
    if not len(spans := spans[spans[:, 0] <= spans[:, 1]]):
        return MaskCrop(0, 0, np.zeros((0, 0), bool))
    x, y = np.divmod(spans, rle["size"][0])
    top, bottom = (0, rle["size"][0]) if np.ptp(x, axis=1).any() else (y.min(), y.max() + 1)
    left, height = x.min(), bottom - top
    first, final = ((x - left) * height + y - top).T
    changes = np.zeros((x.max() + 1 - left) * height + 1, np.int8)
    changes[first] += 1
    changes[final + 1] -= 1
    pixels = changes[:-1].cumsum(dtype=np.int8).view(bool).reshape(-1, height).T
    return MaskCrop(int(left), int(top), pixels)
