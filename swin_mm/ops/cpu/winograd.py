"""3×3 convolution by Winograd's F(m×m, 3×3), with both gradients, for CPUs.

An m×m output tile takes (m+2)² multiplications per channel pair instead of 9m². With the
matrices of `_transforms`, it is  Aᵀ[(G w Gᵀ) ⊙ (B x Bᵀ)]A,  and the sum over channels is one
matrix product per point. Weights are transformed on every call, so they cannot go stale.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops import dispatch
from swin_mm.ops.cpu import vector_kernels as kernels
from swin_mm.ops.cpu.host import empty, parallel_for, pixels, scratch
from swin_mm.ops.cpu.matmul import matmul, transposed

# By tile side, the positive interpolation points that minimise rounding. Their negatives and
# infinity are used too, and zero for even sides. The textbook's 1 and 2 round 4× worse at side 4.
_POINTS = {
    2: (1.0,),
    3: (0.394, 1.265),
    4: (0.672, 1.487),
    5: (0.305, 0.863, 1.681),
    6: (0.536, 1.0, 1.866),
    7: (0.248, 0.708, 1.106, 2.052),
}


class _Transforms(NamedTuple):
    output: np.ndarray  # A: (m + 2, m)
    input: np.ndarray  # B: (m + 2, m + 2)
    weight: np.ndarray  # G: (m + 2, 3)
    flipped_weight: np.ndarray


@cache
def _transforms(side: int, dtype: torch.dtype) -> _Transforms:
    """Toom-Cook's matrices: A and G evaluate polynomials at the points, and B interpolates."""
    points = [*_POINTS[side], *(-point for point in _POINTS[side]), np.inf, 0.0][: side + 2]
    angles = np.arctan(points)[:, None]

    def evaluate(terms: int) -> np.ndarray:
        powers = np.arange(terms)
        return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]

    interpolate = np.linalg.inv(evaluate(side + 2)).T
    matrices = evaluate(side), interpolate, evaluate(3), evaluate(3)[:, ::-1]
    # Rounding leaves specks where zeros belong, and their products would be slow subnormals.
    exact = [np.where(abs(matrix) < 1e-12, 0, matrix) for matrix in matrices]
    return _Transforms(*(np.ascontiguousarray(m, f"f{dtype.itemsize}") for m in exact))


def _read(image: np.ndarray, points: Tensor, matrix: np.ndarray, side: int, first: int = 0) -> None:
    """Transform the tiles of `image` from `first` on into `points`."""
    arguments = image, points.numpy(), matrix, first, side
    parallel_for(kernels.tiles_to_points, points.shape[1], *arguments)


def _write(
    out: Tensor,
    points: Tensor,
    matrix: np.ndarray,
    first: int = 0,
    bias: Tensor | None = None,
    relu: bool = False,
) -> None:
    """Transform `points` into the tiles of the channels-last `out` from `first` on."""
    bias = out.new_zeros(out.shape[1]) if bias is None else bias.detach().contiguous()
    arguments = pixels(out), points.numpy(), matrix, first, bias.numpy(), relu
    parallel_for(kernels.points_to_tiles, points.shape[1], *arguments)


def _strips(x: Tensor, side: int, *channels: int) -> Iterator[tuple[int, list[Tensor]]]:
    """Each strip's first tile, and a (points, tiles, C) buffer for each number of channels."""
    batch, _, height, width = x.shape
    total = batch * -(-height // side) * -(-width // side)
    # An odd length keeps a tile's points from landing in the same cache sets.
    length = -(-total // max(1, round(total / dispatch.strip_tiles(x, side)))) | 1
    for first in range(0, total, length):
        shape = (side + 2) ** 2, min(length, total - first)
        buffers = zip(("input", "hidden"), channels, strict=True)
        yield first, [scratch(name, (*shape, count), x) for name, count in buffers]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, side: int, relu: bool
    ) -> Tensor:
        out_channels, in_channels = weight.shape[:2]
        ctx.side, ctx.rounds = side, dispatch.rounds_tiles(x, side)
        transforms, image = _transforms(side, x.dtype), pixels(x)
        weights = scratch("weights", ((side + 2) ** 2, in_channels, out_channels), x)
        taps = transposed(weight.flatten(1)).view(in_channels, 3, 3, out_channels)
        _read(taps.numpy(), weights, transforms.weight, 3)
        out = empty((len(x), out_channels, *x.shape[2:]), x, channels_last=True)
        for first, (points, products) in _strips(x, side, in_channels, out_channels):
            _read(image, points, transforms.input, side, first)
            matmul(points, weights, products, ctx.rounds)
            _write(out, products, transforms.output, first, bias, relu)
        ctx.save_for_backward(x, weight, out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The input's gradient is `grad` convolved with the flipped weights. That is linear in
        them, so pairing it with the input gives their gradient from the same transformed `grad`.
        """
        (x, weight, activated), side = ctx.saved_tensors, ctx.side
        if activated is not None:
            masked = empty(grad.shape, x, channels_last=True)
            grad = torch.ops.aten.threshold_backward(grad, activated, 0, grad_input=masked)
        transforms, gradient = _transforms(side, x.dtype), pixels(grad)
        shape = (side + 2) ** 2, *weight.shape[:2]
        grad_x = grad_weight = grad_bias = None
        needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        if needs_x:
            weights = scratch("weights", shape, x)
            taps = transposed(weight.flatten(2)).unflatten(1, (3, 3))  # (out, 3, 3, in)
            _read(taps.numpy(), weights, transforms.flipped_weight, 3)
            grad_x = empty(x.shape, x, channels_last=True)
        if needs_weight:
            image, grad_weights = pixels(x), empty(shape, x)
            grad_weight = empty(weight.shape, x, channels_last=True)
        for first, (points, inputs) in _strips(x, side, *weight.shape[:2]):
            _read(gradient, points, transforms.input, side, first)
            if grad_x is not None:
                matmul(points, weights, inputs, ctx.rounds)
                _write(grad_x, inputs, transforms.output, first)
            if grad_weight is not None:
                _read(image, inputs, transforms.output, side, first)
                matmul(points.mT, inputs, grad_weights, ctx.rounds, add=first > 0)
        if grad_weight is not None:
            _write(grad_weight, grad_weights, transforms.flipped_weight)
            grad_weight = transposed(grad_weight.flatten(2).mT).view(weight.shape)
        if needs_bias:
            grad_bias = torch.from_numpy(gradient).flatten(0, 2).sum(0)
        return grad_x, grad_weight, grad_bias, None, None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, side: int, relu: bool) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)`, then ReLU if asked, in channels-last memory."""
    return _Convolution.apply(x, weight, bias, side, relu)
