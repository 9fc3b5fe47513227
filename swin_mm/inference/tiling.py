"""Cutting a large image into overlapping tiles, and blending their logits into one label map."""

from collections.abc import Callable
from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from swin_mm.ops.resize import resize_argmax

MIN_TILE = 64
STRIDE = 4  # pixels per cell of logits
_ALIGN = 32  # tiles start on the coarsest feature map's grid, so they all sample the image alike


class Tile(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    def of(self, image: np.ndarray) -> np.ndarray:
        return image[self.top : self.bottom, self.left : self.right]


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


def tiles_of(image: np.ndarray, side: int) -> tqdm[Tile]:
    """The tiles row by row, with a progress bar if they take long."""
    grid = product(spans(image.shape[0], side), spans(image.shape[1], side))
    tiles = [Tile(left, top, right, bottom) for (top, bottom), (left, right) in grid]
    return tqdm(tiles, unit="tile", leave=False, delay=3, disable=None)


def label_type(classes: int) -> np.dtype:
    return np.min_scalar_type(classes - 1)


def label_in_tiles(
    logits_of: Callable[[np.ndarray], Tensor], image: np.ndarray, side: int
) -> np.ndarray:
    """The label map of logits that fade from each tile into the next across their overlap.

    `logits_of` gives (classes, ceil(h / STRIDE), ceil(w / STRIDE)) for a tile's pixels.
    """
    height, width = image.shape[:2]
    shared = overlap_of(side) // STRIDE
    # The later tile's weight. With two cells of none, the earlier tile can finish one cell of
    # the overlap, so that no pixel is interpolated from the edge of either's logits.
    fade = (torch.arange(shared) - 1).clamp(min=0) / (shared - 1)
    labels = from_left = None
    # What a row hands down to the next grows with the image's width, so it waits on disk.
    with TemporaryDirectory() as folder:
        for tile in tiles_of(image, side):
            logits = logits_of(tile.of(image)).cpu().clone()
            if labels is None:
                labels = np.empty((height, width), label_type(len(logits)))
            if tile.left and from_left is not None:
                logits[..., :shared] = from_left.lerp(logits[..., :shared], fade)
            if tile.right < width:
                from_left = logits[..., -shared:].clone()
                logits = logits[..., : 2 - shared]
                tile = tile._replace(right=tile.right - (shared - 1) * STRIDE)

            from_above = Path(folder, f"{tile.left}.npy")
            if tile.top:
                above = torch.from_numpy(np.load(from_above))
                logits[:, :shared] = above.lerp(logits[:, :shared], fade[:, None])
            if tile.bottom < height:
                np.save(from_above, logits[:, -shared:].numpy())
                logits = logits[:, : 2 - shared]
                tile = tile._replace(bottom=tile.bottom - (shared - 1) * STRIDE)

            found = resize_argmax(logits, (logits.shape[1] * STRIDE, logits.shape[2] * STRIDE))
            x, y, target = STRIDE * bool(tile.left), STRIDE * bool(tile.top), tile.of(labels)
            target[y:, x:] = found[y : target.shape[0], x : target.shape[1]].numpy()
    assert labels is not None
    return labels
