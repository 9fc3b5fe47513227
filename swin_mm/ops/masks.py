"""Instance masks, pasted inside their boxes rather than on the whole image."""

from collections.abc import Sequence
from math import ceil, floor, prod

import numpy as np
import torch
from torch import Tensor

from swin_mm.ops.rle import MaskCrop, encode_mask

__all__ = ["MaskCrop", "encode_mask", "paste_masks", "whole_masks"]

_STRIP, _GPU_STRIP = 1 << 20, 1 << 25  # probabilities held at a time while masks are pasted


def _weights(pixels: Tensor, low: Tensor | float, high: Tensor | float, cells: int) -> Tensor:
    """(..., pixels, cells): the bilinear weights that stretch a side from `low` to `high`."""
    fraction = (pixels + 0.5 - low) / (high - low)
    fraction = fraction.masked_fill(fraction.isinf(), 0.5)  # mmdet's rule for a side of length 0
    distance = (fraction * cells - 0.5)[..., None] - torch.arange(cells, device=pixels.device)
    return (1 - distance.abs()).clamp(min=0)


def _stretch(low: float, high: float, cells: int, size: int) -> tuple[int, Tensor]:
    """The first pixel near a box's side, and the (pixels, cells) weights from there."""
    first = min(max(floor(low) - 1, 0), size)
    pixels = torch.arange(first, max(min(ceil(high) + 1, size), first))
    return first, _weights(pixels, low, high, cells)


def _cut(probabilities: Tensor, threshold: float) -> Tensor:
    return probabilities >= threshold if threshold >= 0 else (probabilities * 255).byte()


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
        pixels = [_cut(strip, threshold) for strip in strips]
        crops.append(MaskCrop(left, top, torch.cat(pixels).numpy()))
    return crops


@torch.no_grad()
def whole_masks(
    probabilities: Tensor, boxes: Tensor, size: Sequence[int], threshold: float = 0.5
) -> Tensor:
    """`paste_masks` as (N, H, W) masks of the whole image, on the device of `boxes`."""
    if not boxes.is_cpu:
        return _paste_everywhere(probabilities.float(), boxes.float(), size, threshold)
    masks = np.zeros(
        (len(boxes), *size), bool if threshold >= 0 else np.uint8
    )  # free until touched
    crops = paste_masks(probabilities, boxes, size, threshold)
    for mask, (left, top, pixels) in zip(masks, crops, strict=True):
        mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return torch.from_numpy(masks)


def _paste_everywhere(
    grids: Tensor, boxes: Tensor, size: Sequence[int], threshold: float
) -> Tensor:
    """A GPU prefers a few large matmuls to one for each box."""

    def stretch(sides: Tensor, cells: int, length: int) -> Tensor:
        (low, high), pixels = sides.split(1, dim=1), torch.arange(length, device=boxes.device)
        near = (pixels >= low.floor() - 1) & (pixels < high.ceil() + 1)
        return _weights(pixels, low, high, cells) * near[..., None]

    masks = _cut(grids[:0], threshold).new_empty(len(boxes), *size)
    down = stretch(boxes[:, 1::2], grids.shape[1], size[0])  # (N, H, cells)
    with torch.autocast(boxes.device.type, enabled=False):
        wide = grids @ stretch(boxes[:, ::2], grids.shape[2], size[1]).mT  # (N, cells, W)
        parts = (x.split(_GPU_STRIP // prod(size) + 1) for x in (masks, down, wide))
        for out, rows, columns in zip(*parts, strict=True):
            out.copy_(_cut(rows @ columns, threshold))
    return masks
