"""Bilinear resizing and pooling of feature maps, as a small matrix applied along each axis."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops import dispatch
from swin_mm.ops.conv import pointwise_conv
from swin_mm.ops.host import empty, parallel_for, pixels, scratch
from swin_mm.ops.matmul import matmul, transposed

_STRIP_PIXELS = 2048  # fewer starve the matmuls; more leave the cache


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a cached matrix may later be saved for a backward pass
def resize_matrix(
    source: int, target: int, align_corners: bool, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """(target, source): torch's own linear interpolation, read off from the identity."""
    identity = torch.eye(source, dtype=torch.promote_types(dtype, torch.float32), device=device)
    weights = F.interpolate(identity[None], target, mode="linear", align_corners=align_corners)
    return weights[0].T.contiguous().to(dtype)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _tap_matrix(*resize: Any) -> Tensor:
    """(target, 3 * source): resize each of three taps, shift it into place and add them up."""
    padded = F.pad(resize_matrix(*resize), (0, 0, 1, 1))  # the convolution's zero padding
    return torch.stack([padded[:-2], padded[1:-1], padded[2:]], dim=2).flatten(1)


def _banded_product(matrix: Tensor, x: np.ndarray, out: np.ndarray, base: np.ndarray) -> None:
    from swin_mm.ops.vector_kernels import CHUNK, banded_product  # loads numba

    weights = matrix.contiguous().numpy()
    used = weights != 0
    bands = np.stack([used.argmax(1), used.shape[1] - used[:, ::-1].argmax(1)], axis=1)
    bands[~used.any(1)] = 0
    parallel_for(banded_product, len(out) * -(-out.shape[2] // CHUNK), x, out, weights, bands, base)


class _Resample(torch.autograd.Function):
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
        grad_base = grad if ctx.needs_input_grad[3] else None
        return _Resample.apply(grad, rows.T, columns.T, None), None, None, grad_base


def _dense_resample(lines: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`_Resample` by two matmuls, from (N · h, w, C) to (N, C, H, W)."""
    channels = lines.shape[2]
    # With the matrix expanded, bmm reads the map where it lies; matmul would transpose it.
    wide = torch.bmm(columns.expand(len(lines), -1, -1), lines)
    wide = wide.view(-1, rows.shape[1], len(columns) * channels)
    out = torch.bmm(rows.expand(len(wide), -1, -1), wide)
    return out.view(-1, len(rows), len(columns), channels).permute(0, 3, 1, 2)


def upsample(x: Tensor, size: Any, align_corners: bool, base: Tensor | None = None) -> Tensor:
    """Resize `x` bilinearly to `size` and add `base`."""
    banded = dispatch.uses_kernels(x, x.shape[1])
    if banded or dispatch.has_tensor_cores(x):
        rows, columns = (
            resize_matrix(source, target, align_corners, x.dtype, x.device)
            for source, target in zip(x.shape[2:], size, strict=True)
        )
        if banded:
            return _Resample.apply(x, rows, columns, base)
        out = _dense_resample(x.permute(0, 2, 3, 1).flatten(0, 1), rows, columns)
    else:
        out = F.interpolate(x, size, mode="bilinear", align_corners=align_corners)
    return out if base is None else base + out


def _tap_strips(lines: Tensor, channels: int) -> Iterator[tuple[slice, int, Tensor]]:
    """For runs of `lines` (N · h, w, ·) and each row of taps, a buffer of (pixels, dx · C)."""
    strips = min(len(lines), max(1, lines.shape[:2].numel() // _STRIP_PIXELS))
    for i, dy in product(range(strips), range(3)):
        strip = slice(len(lines) * i // strips, len(lines) * (i + 1) // strips)
        yield strip, dy, scratch(0, (lines[strip].shape[:2].numel(), 3 * channels), lines)


class _AddUpsampledConv(torch.autograd.Function):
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


def add_upsampled_conv(base: Tensor, x: Tensor, weight: Tensor, align_corners: bool) -> Tensor:
    """`base + conv2d(upsample(x), weight, padding=1)`, mixing channels at the size of `x`.

    Resizing treats all channels alike, so it commutes with each of the nine taps' products.
    `base` may be overwritten.
    """
    (batch, channels, height, width), out_channels = x.shape, len(weight)
    rows, columns = (
        _tap_matrix(source, target, align_corners, base.dtype, x.device)
        for source, target in zip(x.shape[2:], base.shape[2:], strict=True)
    )
    if dispatch.uses_kernels(x, out_channels):
        base = base.contiguous(memory_format=torch.channels_last)
        return _AddUpsampledConv.apply(base, x, weight, rows, columns)
    weight = weight.permute(2, 3, 0, 1).reshape(-1, channels)
    taps = pointwise_conv(x.permute(0, 2, 3, 1), weight, None)
    # (N, h, w, dy, dx, C) -> (N * h * dy, w * dx, C)
    taps = taps.view(batch, height, width, 3, 3, out_channels).transpose(2, 3)
    return base + _dense_resample(taps.reshape(-1, 3 * width, out_channels), rows, columns)


def _pool_matrix(x: Tensor, axis: int, bins: int) -> Tensor:
    """(bins, size): bin i averages from floor(i * size / bins) to ceil((i + 1) * size / bins)."""
    size = x.shape[axis]
    position = torch.arange(size, device=x.device) * bins
    start = torch.arange(bins, device=x.device)[:, None] * size
    inside = ((position + bins > start) & (position < start + size)).to(x.dtype)
    return inside / inside.sum(1, keepdim=True)


def adaptive_average(x: Tensor, bins: int | tuple[int, int]) -> Tensor:
    """`adaptive_avg_pool2d`, whose export fixes the example's size. Apple's needs even bins."""
    if not (dispatch.exporting() or x.is_mps):
        return F.adaptive_avg_pool2d(x, bins)
    down, across = (bins, bins) if isinstance(bins, int) else bins
    return _pool_matrix(x, 2, down) @ x @ _pool_matrix(x, 3, across).transpose(0, 1)
