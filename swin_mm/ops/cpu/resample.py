"""Resampling by banded matrices, alone and after a convolution's taps."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops import dispatch
from swin_mm.ops.cpu.host import empty, parallel_for, pixels, scratch
from swin_mm.ops.cpu.matmul import matmul, transposed
from swin_mm.ops.cpu.vector_kernels import CHUNK, banded_product

_STRIP_PIXELS = 2048  # fewer starve the matmuls; more leave the cache


def _banded_product(matrix: Tensor, x: np.ndarray, out: np.ndarray, base: np.ndarray) -> None:
    weights = matrix.contiguous().numpy()
    used = weights != 0
    bands = np.stack([used.argmax(1), used.shape[1] - used[:, ::-1].argmax(1)], axis=1)
    bands[~used.any(1)] = 0
    parallel_for(banded_product, len(out) * -(-out.shape[2] // CHUNK), x, out, weights, bands, base)


class Resample(torch.autograd.Function):
    """rows · x · columnsᵀ + base for each channel, skipping the zeros outside the bands."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, columns: Tensor, base: Tensor | None) -> Tensor:
        ctx.matrices = rows, columns
        (batch, channels, x_rows, _), height, width = x.shape, len(rows), len(columns)
        wide = empty((batch * x_rows, width, channels), x).numpy()
        _banded_product(columns, pixels(x).reshape(len(wide), -1, channels), wide, wide[:0])
        out = empty((batch, channels, height, width), x, channels_last=True)
        lines = pixels(out).reshape(batch, height, -1)  # (N, H, W * C)
        start = lines[:0] if base is None else pixels(base).reshape(lines.shape)
        _banded_product(rows, wide.reshape(batch, x_rows, -1), lines, start)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns = ctx.matrices
        *_, needs_base = ctx.needs_input_grad
        grad_base = grad if needs_base else None
        return Resample.apply(grad, rows.T, columns.T, None), None, None, grad_base


def _tap_strips(lines: Tensor, channels: int) -> Iterator[tuple[slice, int, Tensor]]:
    """For runs of `lines` (N · h, w, ·) and each row of taps, a buffer of (pixels, dx · C)."""
    strips = min(len(lines), max(1, lines.shape[:2].numel() // _STRIP_PIXELS))
    for i, dy in product(range(strips), range(3)):
        strip = slice(len(lines) * i // strips, len(lines) * (i + 1) // strips)
        yield strip, dy, scratch("input", (lines[strip].shape[:2].numel(), 3 * channels), lines)


class AddUpsampledConv(torch.autograd.Function):
    """The taps' products are resampled across while they are in the cache."""

    @staticmethod
    def forward(
        ctx: Any, base: Tensor, x: Tensor, weight: Tensor, rows: Tensor, columns: Tensor
    ) -> Tensor:
        (batch, channels, height, width), ctx.rounds = base.shape, dispatch.rounds(x)
        lines = torch.from_numpy(pixels(x)).flatten(0, 1)
        weights = transposed(weight.flatten(1)).view(-1, 3, 3 * channels)  # (in, dy, dx · C)
        wide = empty((len(lines), 3, width, channels), x).numpy()
        for strip, dy, taps in _tap_strips(lines, channels):
            matmul(lines[strip].flatten(0, 1), weights[:, dy], taps, ctx.rounds)
            across = taps.numpy().reshape(-1, columns.shape[1], channels)
            _banded_product(columns, across, wide[strip, dy], across[:0])
        out = pixels(base).reshape(batch, height, -1)
        _banded_product(rows, wide.reshape(batch, rows.shape[1], -1), out, out)
        ctx.mark_dirty(base)
        ctx.save_for_backward(x, weight, rows, columns)
        return base

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, rows, columns), (batch, channels, height, width) = ctx.saved_tensors, grad.shape
        lines = torch.from_numpy(pixels(x)).flatten(0, 1)
        weights = transposed(weight.flatten(1)).view(-1, 3, 3 * channels)
        wide = empty((len(lines), 3, width, channels), x).numpy()
        grad_x, grad_weights = empty(x.shape, x, channels_last=True), empty(weights.shape, x)
        down = pixels(grad).reshape(batch, height, -1)
        _banded_product(rows.T, down, wide.reshape(batch, rows.shape[1], -1), down[:0])
        for strip, dy, taps in _tap_strips(lines, channels):
            across = taps.numpy().reshape(-1, columns.shape[1], channels)
            _banded_product(columns.T, wide[strip, dy], across, across[:0])
            inputs, grad_inputs = (
                part[strip].flatten(0, 1)
                for part in (lines, grad_x.permute(0, 2, 3, 1).flatten(0, 1))
            )
            matmul(taps, weights[:, dy].T, grad_inputs, ctx.rounds, add=dy > 0)
            matmul(inputs.T, taps, grad_weights[:, dy], ctx.rounds, add=strip.start > 0)
        grad_weight = transposed(grad_weights.view(-1, channels)).view(weight.shape)
        return grad, grad_x, grad_weight, None, None
