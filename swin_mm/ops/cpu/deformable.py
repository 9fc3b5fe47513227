"""Deformable attention on a CPU. A head's 32 channels are one vector, and no sample is stored."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.cpu.host import parallel_for
from swin_mm.ops.cpu.simd import inline, kernel, lane_sum, store, vectors_of
from swin_mm.ops.dispatch import TOKEN_LANES

load, zeros = vectors_of(TOKEN_LANES)


@inline
def _cell(fraction: float, side: int) -> tuple:
    """The cell at or before a place, and the way from it to the next. NaN lies outside."""
    at = fraction * np.float32(side) - np.float32(0.5)
    if not -1 < at < side:
        return -2, np.float32(0)
    cell = math.floor(at)
    return cell, at - np.float32(cell)


@kernel
def _sample(
    start: int,
    stop: int,
    levels: ndarray,
    values: ndarray,
    places: ndarray,
    weights: ndarray,
    out: ndarray,
    grads: tuple[ndarray, ndarray, ndarray],
) -> None:
    """Fills `out`; or, if the inputs' `grads` are not empty, fills those from the gradient `out`.

    An item is one head of one image, so no two threads add to the same value's gradient.
    """
    of_values, of_places, of_weights = grads
    backward, one = of_values.size > 0, np.float32(1)
    for item in range(start, stop):
        n, head = divmod(item, values.shape[2])
        for query in range(places.shape[1]):
            total = load(out, (n, query, head, 0)) if backward else zeros(values)
            for level in range(len(levels)):
                height, width, first = levels[level, 0], levels[level, 1], levels[level, 2]
                for point in range(places.shape[4]):
                    at = n, query, head, level, point
                    left, across = _cell(places[n, query, head, level, point, 0], width)
                    top, down = _cell(places[n, query, head, level, point, 1], height)
                    by_x = by_y = by_weight = np.float32(0)
                    for dy in range(2):
                        for dx in range(2):
                            if not (0 <= top + dy < height and 0 <= left + dx < width):
                                continue
                            token = n, first + (top + dy) * width + left + dx, head, 0
                            x, y = across if dx else one - across, down if dy else one - down
                            share = weights[at] * x * y
                            if not backward:
                                total += load(values, token) * share
                                continue
                            store(of_values, token, load(of_values, token) + total * share)
                            dot = lane_sum(load(values, token) * total)
                            by_weight += dot * x * y
                            by_x += dot * y if dx else -dot * y
                            by_y += dot * x if dy else -dot * x
                    if backward:
                        of_weights[at] = by_weight
                        of_places[n, query, head, level, point, 0] = by_x * weights[at] * width
                        of_places[n, query, head, level, point, 1] = by_y * weights[at] * height
            if not backward:
                store(out, (n, query, head, 0), total)


def _run(levels: ndarray, inputs: Sequence[Tensor], out: Tensor, grads: Sequence[Tensor]) -> None:
    arrays = (x.detach().numpy() for x in (*inputs, out))
    items = inputs[0].shape[0] * inputs[0].shape[2]
    parallel_for(_sample, items, levels, *arrays, tuple(x.numpy() for x in grads))


class Sample(torch.autograd.Function):
    """`deformable_attention`'s arguments, contiguous, to (N, queries, heads, channels)."""

    @staticmethod
    def forward(ctx: Any, sizes: Sequence[Sequence[int]], *inputs: Tensor) -> Tensor:
        values, places, weights = inputs
        starts = np.cumsum([0, *(height * width for height, width in sizes)])
        expected = len(values), places.shape[1], values.shape[2], len(sizes), places.shape[4]
        if (starts[-1], weights.shape, places.shape) != (values.shape[1], expected, (*expected, 2)):
            raise ValueError("deformable attention got tensors whose shapes do not fit together")
        ctx.levels = np.column_stack([sizes, starts[:-1]])
        ctx.save_for_backward(*inputs)
        out = values.new_empty(*places.shape[:3], TOKEN_LANES)
        _run(ctx.levels, inputs, out, [x.detach()[:0] for x in inputs])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = list(map(torch.zeros_like, ctx.saved_tensors))
        _run(ctx.levels, ctx.saved_tensors, grad.contiguous(), grads)
        return None, *grads
