# ruff: noqa: ANN001, ANN202 (Triton reads annotations as its own types)
# mypy: allow-untyped-defs
"""Greedy non-maximum suppression that compares boxes with survivors alone, and stops at a cap."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_mm.ops.triton import launch


@triton.jit
def _corners(boxes, index):
    box = boxes + 4 * index
    return tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)


@triton.jit
def _overlap(boxes, ours, theirs, threshold):
    """(ours, theirs): whether the IoU is above the threshold, in torchvision's arithmetic."""
    x1, y1, x2, y2 = _corners(boxes, ours[:, None])
    left, top, right, bottom = _corners(boxes, theirs[None, :])
    width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
    shared = width * tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
    union = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared
    return tl.div_rn(shared, union) > threshold


@triton.jit(do_not_specialize=["count", "limit"])
def _suppress(boxes, places, count, limit, threshold, BLOCK: tl.constexpr):
    """One program. `places` gets the survivors, and their number at `limit`."""
    lane, start, kept = tl.arange(0, BLOCK), 0, 0
    while (start < count) & (kept < limit):
        index, alive = tl.minimum(start + lane, count - 1), start + lane < count
        for first in range(0, kept, BLOCK):
            rival = tl.load(places + tl.minimum(first + lane, kept - 1))
            alive &= tl.max(_overlap(boxes, index, rival, threshold).to(tl.int32), 1) == 0
        # Within the block, repeat until nothing changes: each round settles at least one more.
        beaten_by = _overlap(boxes, index, index, threshold) & (lane[None, :] < lane[:, None])
        keep, changes = alive, 1
        while changes > 0:
            settled = alive & (tl.max((beaten_by & keep[None, :]).to(tl.int32), 1) == 0)
            changes, keep = tl.sum((settled != keep).to(tl.int32)), settled
        place = kept + tl.cumsum(keep.to(tl.int32)) - 1
        tl.store(places + place, index, keep & (place < limit))
        start, kept = start + BLOCK, kept + tl.sum(keep.to(tl.int32))
        tl.debug_barrier()  # the next block reads what other threads stored
    tl.store(places + limit, tl.minimum(kept, limit))


def first_survivors(boxes: Tensor, threshold: float, limit: int) -> Tensor:
    """The places of the first `limit` boxes, given best first, that no better survivor overlaps."""
    places = boxes.new_empty(limit + 1, dtype=torch.int32)
    arguments = boxes.contiguous(), places, len(boxes), limit, threshold
    launch(_suppress, (1,), *arguments, BLOCK=64, num_warps=8, enable_fp_fusion=False)
    return places[: int(places[limit])]
