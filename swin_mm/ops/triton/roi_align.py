# ruff: noqa: ANN001, ANN202 (Triton reads annotations as its own types)
# mypy: allow-untyped-defs
"""Aligned average RoIAlign of a whole channels-last pyramid, in one launch and any precision.

A program owns one bin. Its gradient is added atomically, so its last bits vary between runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.precision import constant
from swin_mm.ops.triton import launch


@triton.jit
def _bin(roi, axis, index, bins, scale, size, ratio):
    """Along one axis: the bin's start, its side, its samples, and the pixels that they read."""
    low, high = tl.load(roi + 1 + axis) * scale - 0.5, tl.load(roi + 3 + axis) * scale - 0.5
    finite = tl.abs(high - low) < float("inf")  # a diverged model's boxes pool nothing
    side = tl.where(finite, tl.div_rn(high - low, bins), 0.0)
    start = tl.where(finite, low + index * side, 0.0)
    samples = tl.where(finite, tl.where(ratio > 0, ratio, tl.ceil(side)), 0.0)
    margin = 0.5 * side / tl.maximum(samples, 1.0)
    near, far = start + margin, start + side - margin
    first = tl.clamp(tl.minimum(near, far), 0.0, size - 1).to(tl.int32)
    last = tl.ceil(tl.clamp(tl.maximum(near, far), 0.0, size - 1)).to(tl.int32)
    return start, side, samples, first, last + 1


@triton.jit
def _weight(pixel, start, side, samples, size):
    """A pixel's bilinear weight along one axis, averaged over a bin's samples."""
    total, share = 0.0, 1 / tl.maximum(samples, 1.0)
    for sample in range(0, samples.to(tl.int32)):
        at = start + (sample + 0.5) * side * share
        weight = tl.maximum(1 - tl.abs(tl.clamp(at, 0.0, size - 1) - pixel), 0.0)
        total += tl.where((at >= -1) & (at <= size), weight, 0.0)
    return total * share


@triton.jit
def _pool(
    pooled, maps, geometry, rois, levels, ratio,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, LANES: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    """`geometry` is each level's height, width and scale. Backward, `maps` sum `pooled` up."""
    cell, channel = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    number, row, column = cell // (ROWS * COLUMNS), cell // COLUMNS % ROWS, cell % COLUMNS
    roi, level, pixels = rois + 5 * number, tl.load(levels + number), maps[0]
    for other in tl.static_range(1, len(maps)):
        if level == other:
            pixels = maps[other]
    facts = geometry + 3 * level
    height, width, scale = tl.load(facts), tl.load(facts + 1), tl.load(facts + 2)
    y0, tall, down, top, bottom = _bin(roi, 1, row, 1.0 * ROWS, scale, height, ratio)
    x0, wide, across, left, right = _bin(roi, 0, column, 1.0 * COLUMNS, scale, width, ratio)
    first_line, exists = tl.load(roi).to(tl.int64) * height.to(tl.int64), channel < CHANNELS

    values = tl.zeros((LANES,), tl.float32)
    if BACKWARD:
        values += tl.load(pooled + cell * CHANNELS + channel, exists, 0.0)
    for y in range(top, bottom):
        line, y_weight = (first_line + y) * width.to(tl.int64), _weight(y, y0, tall, down, height)
        for x in range(left, right):
            pixel = pixels + (line + x) * CHANNELS + channel
            weight = y_weight * _weight(x, x0, wide, across, width)
            if BACKWARD:
                tl.atomic_add(pixel, weight * values, exists, sem="relaxed")
            else:
                values += weight * tl.load(pixel, exists, 0.0).to(tl.float32)
    if not BACKWARD:
        tl.store(pooled + cell * CHANNELS + channel, values, exists)


def _launch(
    pooled: Tensor, maps: Sequence[Tensor], *inputs: Tensor, ratio: int, backward: bool
) -> None:
    """`pooled` and `maps` are (N, H, W, C)."""
    _, rows, columns, channels = pooled.shape
    lanes, grid = triton.next_power_of_2(channels), (pooled.shape[:3].numel(),)
    sizes = dict(ROWS=rows, COLUMNS=columns, CHANNELS=channels, LANES=lanes)
    arguments = pooled, tuple(maps), *inputs, float(ratio)
    launch(_pool, grid, *arguments, **sizes, BACKWARD=backward, num_warps=1 + (lanes > 256))


class RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rois: Tensor, levels: Tensor, options: tuple, *maps: Tensor) -> Tensor:
        scales, size, ctx.ratio = options
        facts = [(*x.shape[2:], scale) for x, scale in zip(maps, scales, strict=True)]
        inputs = constant(facts, rois), rois.contiguous(), levels.contiguous()
        pixels = [x.permute(0, 2, 3, 1).contiguous().to(maps[0].dtype) for x in maps]
        pooled = maps[0].new_empty(len(rois), *size, maps[0].shape[1])
        _launch(pooled, pixels, *inputs, ratio=ctx.ratio, backward=False)
        ctx.shapes = [x.shape for x in pixels]
        ctx.save_for_backward(*inputs)
        return pooled.permute(0, 3, 1, 2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums = [grad.new_zeros(shape, dtype=torch.float32) for shape in ctx.shapes]
        grad = grad.permute(0, 2, 3, 1).contiguous()
        _launch(grad, sums, *ctx.saved_tensors, ratio=ctx.ratio, backward=True)
        return None, None, None, *(total.permute(0, 3, 1, 2) for total in sums)
