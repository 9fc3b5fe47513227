"""Bilinear resizing and pooling of feature maps, as a small matrix applied along each axis."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops import dispatch
from swin_mm.ops.conv import pointwise_conv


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


def _dense_resample(lines: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Resampling by two matmuls, from (N · h, w, C) to (N, C, H, W)."""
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
            from swin_mm.ops.cpu.resample import Resample  # loads numba

            return Resample.apply(x, rows, columns, base)
        out = _dense_resample(x.permute(0, 2, 3, 1).flatten(0, 1), rows, columns)
    else:
        out = F.interpolate(x, size, mode="bilinear", align_corners=align_corners)
    return out if base is None else base + out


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
        from swin_mm.ops.cpu.resample import AddUpsampledConv  # loads numba

        base = base.contiguous(memory_format=torch.channels_last)
        return AddUpsampledConv.apply(base, x, weight, rows, columns)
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
