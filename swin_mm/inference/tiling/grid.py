"""Cutting a large image into overlapping tiles."""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from swin_mm.errors import UserError

MIN_TILE = 64
_ALIGN = 32  # tiles start on the coarsest feature map's grid, so they all sample the image alike


class Tile(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def of(self, image: np.ndarray) -> np.ndarray:
        return image[self.top : self.bottom, self.left : self.right]


def check_tile(tile: object) -> None:
    if tile not in (None, "off") and not (type(tile) is int and tile >= MIN_TILE):
        raise UserError(f"--tile is a side in pixels, {MIN_TILE} or more, or off, not {tile}.")


def overlap_of(side: int) -> int:
    """How many pixels neighbouring tiles share: about a quarter of a side."""
    return max(side // 4 // _ALIGN, 1) * _ALIGN


def spans(length: int, side: int) -> list[tuple[int, int]]:
    """The fewest (start, stop), of about equal size, that cover `length` with the exact overlap."""
    if length <= side:
        return [(0, length)]
    overlap = overlap_of(side)
    units = -((overlap - length) // _ALIGN)
    count = -(-units // ((side - overlap) // _ALIGN))
    starts = [i * units // count * _ALIGN for i in range(count + 1)]
    return [(start, min(following + overlap, length)) for start, following in pairwise(starts)]


def tiles_of(size: tuple[int, int], side: int) -> tqdm[Tile]:
    """The tiles row by row, with a progress bar if they take long."""
    grid = product(spans(size[0], side), spans(size[1], side))
    tiles = [Tile(left, top, right, bottom) for (top, bottom), (left, right) in grid]
    return tqdm(tiles, unit="tile", leave=False, delay=3, disable=None)
