"""RoIAlign as a sparse matmul: a bin is a weighted sum of whole channels-last pixels.

Its weights are the product of one set for each axis.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops import dispatch
from swin_mm.ops.cpu import host

_CACHED_VALUES = 1 << 21  # pooled at a time, in memory that the allocator hands out again


class _Axis(NamedTuple):
    """Along one axis, each bin is the sum of `weights[:length]` times the pixels from `first`."""

    first: Tensor  # (RoIs, bins)
    length: Tensor  # (RoIs, bins)
    weights: Tensor  # (RoIs, bins, taps)


def _axis(sides: Tensor, bins: int, size: int, sampling_ratio: int) -> _Axis:
    """The weights for (RoIs, 2) starts and ends, on an axis of `size` pixels."""
    start, end = (sides - 0.5).T[..., None, None]  # each (RoIs, 1, 1)
    step = (end - start) / bins
    samples = torch.full_like(step, sampling_ratio) if sampling_ratio > 0 else step.ceil()
    sample = torch.arange(max(int(samples.max()), 1))
    divisor = samples.clamp(min=1)
    at = start + torch.arange(bins)[:, None] * step + (sample + 0.5) * step / divisor
    counted = (sample < samples) & (at >= -1) & (at <= size)  # (RoIs, bins, samples)
    at = at.clamp(0, size - 1)
    first = at.amin(dim=2).long()
    tap = (at.long() - first[..., None]) * counted
    share, beyond = counted / divisor, at.frac()
    length = ((tap + 1 + (beyond > 0)) * counted).amax(dim=2)
    weights = at.new_zeros(*first.shape, int(length.max()) + 2)
    weights.scatter_add_(2, tap, share * (1 - beyond)).scatter_add_(2, tap + 1, share * beyond)
    return _Axis(first, length, weights)


def _ranges(counts: Tensor, *starts: Tensor) -> list[Tensor]:
    """For ranges laid end to end: each item's range, then its value counting from each start."""
    owner = torch.repeat_interleave(counts)
    position, begins = torch.arange(len(owner)), counts.cumsum(0) - counts
    return [owner, *((start - begins).index_select(0, owner).add_(position) for start in starts)]


def _taps(rois: Tensor, shape: torch.Size, size: Sequence[int], ratio: int) -> list[Tensor]:
    """Pooling as a sparse matrix: the entries in each bin, and each entry's pixel and weight."""
    height, width = shape[2:]
    y, x = _axis(rois[:, 2::2], size[0], height, ratio), _axis(rois[:, 1::2], size[1], width, ratio)

    def per_bin(rows: Tensor | int, columns: Tensor | int) -> Tensor:
        """Spread (RoIs, h, 1) + (RoIs, 1, w) over the bins."""
        return torch.add(rows, columns).expand(-1, *size).flatten()

    def first_weights(axis: _Axis) -> Tensor:
        return torch.arange(axis.first.numel()).view_as(axis.first) * axis.weights.shape[2]

    # A bin is a few rows of pixels, and a row is a few neighbours.
    rows, columns = per_bin(y.length[..., None], 0), per_bin(0, x.length[:, None])
    top = y.first + rois[:, :1].long() * height
    bin_, row, y_tap = _ranges(
        rows, per_bin(top[..., None], 0), per_bin(first_weights(y)[..., None], 0)
    )
    line, pixel, x_tap = _ranges(
        columns[bin_],
        row * width + per_bin(0, x.first[:, None])[bin_],
        per_bin(0, first_weights(x)[:, None])[bin_],
    )
    weight = y.weights.take(y_tap).index_select(0, line) * x.weights.take(x_tap)
    return [rows * columns, pixel, weight]


def _weighted_sums(table: Tensor, counts: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """For each count, the weighted sum of that many of `rows` in the table."""
    starts, weights = counts.cumsum(0) - counts, weights.to(table.dtype)
    return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)


def _pixels(x: Tensor) -> Tensor:
    """(N, C, H, W) -> (N·H·W, C), without a copy when channels come last."""
    return x.detach().permute(0, 2, 3, 1).contiguous().flatten(0, 2)


class RoIAlign(torch.autograd.Function):
    """The sparse product, whose gradient is the transposed one. It keeps no feature map."""

    @staticmethod
    def forward(ctx: Any, rois: Tensor, levels: Tensor, options: tuple, *maps: Tensor) -> Tensor:
        scales, size, ratio = options
        ctx.shapes, ctx.taps = [x.shape for x in maps], [[] for _ in maps]
        shape = (len(rois), *size, maps[0].shape[1])
        out = (
            host.empty(shape, maps[0]) if dispatch.plain_cpu(maps[0]) else maps[0].new_empty(shape)
        )
        for level in levels.unique().tolist():
            table, scaled = _pixels(maps[level]), rois * rois.new_tensor([1, *[scales[level]] * 4])
            for chosen in (
                (levels == level).nonzero()[:, 0].split(_CACHED_VALUES // prod(shape[1:]) + 1)
            ):
                taps = _taps(scaled[chosen], maps[level].shape, size, ratio)
                out.index_copy_(0, chosen, _weighted_sums(table, *taps).view(-1, *shape[1:]))
                ctx.taps[level].append((chosen, *taps))
        return out.permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, area = _pixels(grad), grad.shape[2] * grad.shape[3]
        grads = []
        for (batch, channels, height, width), taps in zip(ctx.shapes, ctx.taps, strict=True):
            if taps:
                chosen, counts, pixel, weight = map(torch.cat, zip(*taps, strict=True))
                bins = (chosen[:, None] * area + torch.arange(area)).flatten()
                order = pixel.int().argsort(stable=True)
                uses = pixel.bincount(minlength=batch * height * width)
                bins = bins.repeat_interleave(counts).index_select(0, order)
                sums = _weighted_sums(table, uses, bins, weight.index_select(0, order))
            else:  # zeros and not None, so that every parameter gets a gradient
                sums = grad.new_zeros(batch * height * width, channels)
            # `data` is no view, so autograd can add the map's other gradients to it in place.
            grads.append(sums.view(batch, height, width, channels).permute(0, 3, 1, 2).data)
        return None, None, None, *grads


def axis_matrix(sides: Tensor, bins: int, size: int) -> tuple[slice, Tensor]:
    """The pixels that any of the RoIs reads along one axis, and (RoIs, bins, pixels) weights."""
    first, length, weights = _axis(sides, bins, size, 0)
    low, high, taps = int(first.min()), int((first + length).max()), weights.shape[2]
    dense = weights.new_zeros(*first.shape, high - low + taps)
    dense.scatter_(2, first[..., None] - low + torch.arange(taps), weights)
    return slice(low, high), dense[..., : high - low]
