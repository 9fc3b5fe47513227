"""COCO run lengths of whole-image masks, in one pass over their memory.

Runs go down the columns, and other encoders first copy each mask into column order. Here rows
are compared eight pixels at a time, and only the few changes are put in that order.
"""

import numpy as np

from swin_mm.data.geometry import Rle
from swin_mm.ops.simd import kernel


def encode_masks(masks: np.ndarray) -> list[Rle]:
    """Encode (N, H, W) boolean masks as pycocotools would."""
    _, height, width = masks.shape
    scratch = np.empty(height * width, np.int32)  # touched only as far as there are changes
    return [
        {
            "size": [height, width],
            "counts": _text(_ends(mask.ravel().view(np.uint8), width, scratch)).tobytes().decode(),
        }
        for mask in masks
    ]


@kernel
def _ends(pixels: np.ndarray, width: int, changes: np.ndarray) -> np.ndarray:
    """Where each run ends, counted down the columns. `pixels` is flat, in row order."""
    count, last_row = 0, len(pixels) - width
    for x in range(width):  # a column carries on from the foot of the one before
        if pixels[x] != (pixels[last_row + x - 1] if x else 0):
            changes[count] = x
            count += 1
    whole = last_row // 8 * 8
    above, below = pixels[:whole].view(np.uint64), pixels[width : width + whole].view(np.uint64)
    for word in range(len(above) + 1):
        if word == len(above) or above[word] != below[word]:
            for i in range(8 * word, min(8 * word + 8, last_row)):
                changes[count] = i + width
                count += pixels[i] != pixels[i + width]

    starts = np.zeros(width + 1, np.int64)  # a counting sort by column
    for i in changes[:count]:
        starts[i % width + 1] += 1
    starts = starts.cumsum()
    ends = np.full(count + 1, len(pixels))
    height = len(pixels) // width
    for i in changes[:count]:
        y, x = divmod(i, width)
        ends[starts[x]] = x * height + y
        starts[x] += 1
    return ends


@kernel
def _text(ends: np.ndarray) -> np.ndarray:
    """COCO's text: each run less the one two before, in signed groups of five bits."""
    text, size = np.empty(7 * len(ends), np.uint8), 0
    for i in range(len(ends)):
        value = ends[i] - (ends[i - 1] if i else 0) - (ends[i - 2] - ends[i - 3] if i > 2 else 0)
        while not -16 <= value < 16:
            text[size] = ord("0") + (value & 31 | 32)
            size += 1
            value >>= 5
        text[size] = ord("0") + (value & 31)
        size += 1
    return text[:size]
