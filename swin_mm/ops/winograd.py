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

from swin_mm.ops import vector_kernels as kernels
from swin_mm.ops.host import empty, parallel_for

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
_STRIP_TILES = 256  # fewer starve the matrix products; more leave the cache


class _Transforms(NamedTuple):
    output: np.ndarray  # A: (m + 2, m)
    input: np.ndarray  # B: (m + 2, m + 2)
    weight: np.ndarray  # G ⊗ G: ((m + 2)², 9)


@cache
def _transforms(side: int, dtype: torch.dtype) -> _Transforms:
    """Toom-Cook's matrices: A and G evaluate polynomials at the points, and B interpolates."""
    points = [*_POINTS[side], *(-point for point in _POINTS[side]), np.inf, 0.0][: side + 2]
    angles = np.arctan(points)[:, None]

    def evaluate(terms: int) -> np.ndarray:
        powers = np.arange(terms)
        return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]

    matrices = evaluate(side), np.linalg.inv(evaluate(side + 2)).T, np.kron(*[evaluate(3)] * 2)
    # Rounding leaves specks where zeros belong, and their products would be slow subnormals.
    exact = [np.where(abs(matrix) < 1e-12, 0, matrix) for matrix in matrices]
    return _Transforms(*(np.ascontiguousarray(m, f"f{dtype.itemsize}") for m in exact))


def _pixels(x: Tensor) -> np.ndarray:
    """(N, C, H, W) -> (N, H, W, C), sharing the memory of a channels-last tensor."""
    return x.detach().permute(0, 2, 3, 1).contiguous().numpy()


class _Tiling:
    """Moves maps of one size into and out of Winograd's domain, a strip of tiles at a time."""

    def __init__(self, x: Tensor, side: int) -> None:
        batch, _, height, width = x.shape
        self.x, self.side, self.points = x, side, (side + 2) ** 2
        self.transforms = _transforms(side, x.dtype)
        self.tiles = batch * -(-height // side) * -(-width // side)
        # An odd length keeps a tile's points from landing in the same cache sets.
        self.length = -(-self.tiles // max(1, round(self.tiles / _STRIP_TILES))) | 1

    def strips(self, *channels: int) -> Iterator[tuple[int, list[Tensor]]]:
        """Each strip's first tile, and a (points, tiles, C) buffer for each number of channels."""
        buffers = [empty((self.points * self.length, count), self.x) for count in channels]
        for first in range(0, self.tiles, self.length):
            tiles = min(self.length, self.tiles - first)
            yield first, [b[: self.points * tiles].view(self.points, tiles, -1) for b in buffers]

    def weights(self, weight: Tensor) -> Tensor:
        """(I, O, 3, 3) -> (points, I, O)."""
        out = empty((self.points, *weight.shape[:2]), self.x)
        matrix = torch.from_numpy(self.transforms.weight)
        torch.mm(matrix, weight.reshape(-1, 9).T, out=out.view(self.points, -1))
        return out

    def read(self, image: np.ndarray, first: int, points: Tensor, matrix: np.ndarray) -> None:
        arguments = image, points.numpy(), matrix, first, self.side
        parallel_for(kernels.tiles_to_points, points.shape[1], *arguments)

    def write(self, out: Tensor, first: int, points: Tensor, bias: Tensor, relu: bool) -> None:
        arguments = points.numpy(), self.transforms.output, first, bias.numpy(), relu
        parallel_for(kernels.points_to_tiles, points.shape[1], _pixels(out), *arguments)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, side: int, relu: bool
    ) -> Tensor:
        out_channels, in_channels = weight.shape[:2]
        tiling, image = _Tiling(x, side), _pixels(x)
        weights = tiling.weights(weight.transpose(0, 1))
        bias = x.new_zeros(out_channels) if bias is None else bias.detach().contiguous()
        out = empty((len(x), out_channels, *x.shape[2:]), x, channels_last=True)
        for first, (points, products) in tiling.strips(in_channels, out_channels):
            tiling.read(image, first, points, tiling.transforms.input)
            tiling.write(out, first, torch.bmm(points, weights, out=products), bias, relu)
        ctx.side = side
        ctx.save_for_backward(x, weight, out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The input's gradient is `grad` convolved with the flipped weights. That is linear in
        them, so pairing it with the input gives their gradient from the same transformed `grad`.
        """
        x, weight, activated = ctx.saved_tensors
        if activated is not None:
            masked = empty(grad.shape, x, channels_last=True)
            grad = torch.ops.aten.threshold_backward(grad, activated, 0, grad_input=masked)
        out_channels, in_channels = weight.shape[:2]
        tiling, image, gradient = _Tiling(x, ctx.side), _pixels(x), _pixels(grad)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            weights, no_bias = tiling.weights(weight.flip(2, 3)), x.new_zeros(in_channels)
            grad_x = empty(x.shape, x, channels_last=True)
        if ctx.needs_input_grad[1]:
            grad_weight = empty((tiling.points, out_channels, in_channels), x)
        for first, (points, inputs) in tiling.strips(out_channels, in_channels):
            tiling.read(gradient, first, points, tiling.transforms.input)
            if grad_x is not None:
                tiling.write(grad_x, first, torch.bmm(points, weights, out=inputs), no_bias, False)
            if grad_weight is not None:
                tiling.read(image, first, inputs, tiling.transforms.output)
                grad_weight.baddbmm_(points.transpose(1, 2), inputs, beta=1 if first else 0)
        if grad_weight is not None:
            flipped = torch.from_numpy(tiling.transforms.weight).flip(1)
            grad_weight = (grad_weight.flatten(1).T @ flipped).view(weight.shape)
        if ctx.needs_input_grad[2]:
            grad_bias = torch.from_numpy(gradient).flatten(0, 2).sum(0)
        return grad_x, grad_weight, grad_bias, None, None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, side: int, relu: bool) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)`, then ReLU if asked, in channels-last memory."""
    return _Convolution.apply(x, weight, bias, side, relu)
