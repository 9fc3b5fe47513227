"""Greedy non-maximum suppression on a CPU, in torchvision's arithmetic."""

import numpy as np
from numpy import ndarray

from swin_mm.ops.cpu.simd import kernel


@kernel
def first_survivors(boxes: ndarray, threshold: float, limit: int) -> ndarray:
    """The places of the first `limit` boxes, given best first, that no better survivor overlaps.

    Each is compared with the survivors alone, many at a time.
    """
    places, kept, count = np.empty(limit, np.int64), np.empty((5, limit), boxes.dtype), 0
    lefts, tops, rights, bottoms, areas = kept[0], kept[1], kept[2], kept[3], kept[4]
    zero = boxes.dtype.type(0)
    for i in range(len(boxes)):
        if count == limit:
            break
        x1, y1, x2, y2 = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        area, overlaps = (x2 - x1) * (y2 - y1), 0
        for j in range(count):
            width = max(zero, min(x2, rights[j]) - max(x1, lefts[j]))
            shared = width * max(zero, min(y2, bottoms[j]) - max(y1, tops[j]))
            overlaps += shared / (areas[j] + area - shared) > threshold
        if not overlaps:
            lefts[count], tops[count], rights[count], bottoms[count] = x1, y1, x2, y2
            places[count], areas[count] = i, area
            count += 1
    return places[:count]
