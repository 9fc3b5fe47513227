"""Average RoIAlign with half-pixel alignment, of feature pyramids and of instance masks.

A bin's value is a weighted sum of pixels, and the weights are the product of one set for each
axis. We gather whole channels-last pixels by those weights, on a GPU with a Triton kernel.
Where neither can run, torchvision does.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from swin_mm.ops import dispatch, host
from swin_mm.ops.precision import widened

_CACHED_VALUES = 1 << 21  # pooled at a time, in memory that the allocator hands out again
_FLOAT_MASKS = 32  # held at a time on a GPU
_TIE = 2e-4  # a mask's bin this near one half may round to either side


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


class _Gather(torch.autograd.Function):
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


def roi_align(
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    size: Sequence[int],
    sampling_ratio: int = 0,
) -> Tensor:
    """Pool each RoI (image, x1, y1, x2, y2) from the map of its level: (RoIs, C, *size).

    `scales` takes image pixels to each map's. Coordinates never drop below float32.
    """
    rois = rois.to(torch.promote_types(maps[0].dtype, torch.float32))
    if dispatch.uses_triton(rois) and not torch.are_deterministic_algorithms_enabled():
        from swin_mm.ops.triton.roi_align import RoIAlign

        return RoIAlign.apply(rois, levels, (scales, size, sampling_ratio), *maps)
    if rois.is_cpu and not dispatch.exporting():
        # A diverged model's boxes are not finite. They pool nothing.
        rois = torch.where(rois.isfinite().all(dim=1, keepdim=True), rois, 0)
        return _Gather.apply(rois, levels, (scales, size, sampling_ratio), *maps)
    if dispatch.exporting():
        chosen = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
    else:  # the same, waiting for the device once
        counts = (levels == torch.arange(len(maps), device=levels.device)[:, None]).sum(dim=1)
        chosen = levels.argsort().split(counts.tolist())
    pooled = [
        torchvision.ops.roi_align(widened(x), rois[rows], size, scale, sampling_ratio, aligned=True)
        for x, rows, scale in zip(maps, chosen, scales, strict=True)
    ]
    order = torch.cat(chosen).argsort().expand_as(levels)  # export cannot work out its length
    out = torch.cat(pooled).index_select(0, order).to(maps[0].dtype)
    return out if dispatch.exporting() else out.contiguous(memory_format=torch.channels_last)


def _matrix(sides: Tensor, bins: int, size: int) -> tuple[slice, Tensor]:
    """The pixels that any of the RoIs reads along one axis, and (RoIs, bins, pixels) weights."""
    first, length, weights = _axis(sides, bins, size, 0)
    low, high, taps = int(first.min()), int((first + length).max()), weights.shape[2]
    dense = weights.new_zeros(*first.shape, high - low + taps)
    dense.scatter_(2, first[..., None] - low + torch.arange(taps), weights)
    return slice(low, high), dense[..., : high - low]


def _sampled(masks: Tensor, boxes: Tensor, owners: Tensor, size: Sequence[int]) -> Tensor:
    """`crop_masks` by torchvision, which needs whole masks as floats: so a few at a time."""
    out = boxes.new_zeros(len(boxes), 1, *size)
    for start in range(0, len(masks), _FLOAT_MASKS):
        images = masks[start : start + _FLOAT_MASKS, None].to(boxes.device, non_blocking=True)
        rois = torch.cat([owners[:, None] - start, boxes], dim=1)
        own = (rois[:, :1] >= 0) & (rois[:, :1] < len(images))  # an empty box pools zeros
        out += torchvision.ops.roi_align(images.to(boxes.dtype), rois * own, size, aligned=True)
    return out[:, 0]


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def crop_masks(masks: Tensor, boxes: Tensor, owners: Tensor, size: Sequence[int]) -> Tensor:
    """RoIAlign of `masks[owners]` (N, H, W) in (N, 4) boxes, without a copy of a mask per box.

    Values fall on the same side of one half as torchvision's, so binary targets are identical.
    """
    if not boxes.is_cpu:
        return _sampled(masks, boxes, owners, size)
    out = boxes.new_empty(len(boxes), *size)
    for owner in owners.unique().tolist():
        chosen, mask = owners == owner, masks[owner]
        rows, down = _matrix(boxes[chosen, 1::2], size[0], mask.shape[0])
        columns, across = _matrix(boxes[chosen, ::2], size[1], mask.shape[1])
        out[chosen] = down.contiguous() @ mask[rows, columns].to(boxes.dtype) @ across.mT
    tied = ((out - 0.5).abs() < _TIE).flatten(1).any(dim=1)
    for owner in owners[tied].unique().tolist():
        chosen = tied & (owners == owner)
        out[chosen] = _sampled(masks[owner, None], boxes[chosen], owners[chosen] * 0, size)
    return out
