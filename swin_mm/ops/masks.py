"""Instance masks, pasted and encoded inside their boxes rather than on the whole image."""

from collections.abc import Sequence
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torch import Tensor

_STRIP = 1 << 20  # probabilities held at a time while one mask is pasted


class MaskCrop(NamedTuple):
    """The part of an image's mask outside which it is empty."""

    left: int
    top: int
    pixels: np.ndarray  # (h, w) bool


def _stretch(low: float, high: float, cells: int, size: int) -> tuple[int, Tensor]:
    """The first pixel near a box's side, and the (pixels, cells) bilinear weights from there."""
    first = min(max(floor(low) - 1, 0), size)
    centres = torch.arange(first, max(min(ceil(high) + 1, size), first)) + 0.5
    fraction = (centres - low) / (high - low)
    fraction = fraction.masked_fill(fraction.isinf(), 0.5)  # mmdet's rule for a side of length 0
    distance = (fraction * cells - 0.5)[:, None] - torch.arange(cells)
    return first, (1 - distance.abs()).clamp(min=0)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def paste_masks(
    probabilities: Tensor, boxes: Tensor, size: Sequence[int], threshold: float = 0.5
) -> list[MaskCrop]:
    """Stretch (N, h, w) probabilities over (N, 4) boxes in an image of `size` (H, W).

    As in mmdet, a negative threshold keeps the probabilities, as uint8 from 0 to 255.
    """
    crops = []
    for grid, (x1, y1, x2, y2) in zip(probabilities.float().cpu(), boxes.tolist(), strict=True):
        top, down = _stretch(y1, y2, grid.shape[0], size[0])
        left, across = _stretch(x1, x2, grid.shape[1], size[1])
        wide = grid @ across.T  # (cells, w)
        strips = (rows @ wide for rows in down.split(_STRIP // max(len(across), 1) + 1))
        pixels = [
            strip >= threshold if threshold >= 0 else (strip * 255).byte() for strip in strips
        ]
        crops.append(MaskCrop(left, top, torch.cat(pixels).numpy()))
    return crops


def expand_masks(
    crops: Sequence[MaskCrop],
    size: Sequence[int],
    dtype: type = bool,
    device: torch.device | None = None,
) -> Tensor:
    """The crops as (N, H, W) masks of the whole image."""
    shape = len(crops), *size
    if device is None or device.type == "cpu":
        masks = torch.from_numpy(np.zeros(shape, dtype))  # numpy's zeros are free until touched
    else:
        masks = torch.from_numpy(np.zeros((), dtype)).to(device).repeat(shape)
    for mask, (left, top, pixels) in zip(masks, crops, strict=True):
        window = mask[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        window.copy_(torch.from_numpy(pixels), non_blocking=True)
    return masks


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
