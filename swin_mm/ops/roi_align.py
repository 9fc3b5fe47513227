"""Average RoIAlign with half-pixel alignment, of feature pyramids and of instance masks."""

from collections.abc import Sequence

import torch
import torchvision
from torch import Tensor

from swin_mm.ops import dispatch
from swin_mm.ops.cpu import roi_align as cpu
from swin_mm.ops.precision import upcast

_FLOAT_MASKS = 32  # held at a time on a GPU
_TIE = 2e-4  # a mask's bin this near one half may round to either side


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
        return cpu.RoIAlign.apply(rois, levels, (scales, size, sampling_ratio), *maps)
    if dispatch.exporting():
        chosen = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
    else:  # the same, waiting for the device once
        counts = (levels == torch.arange(len(maps), device=levels.device)[:, None]).sum(dim=1)
        chosen = levels.argsort().split(counts.tolist())
    pooled = [
        torchvision.ops.roi_align(upcast(x), rois[rows], size, scale, sampling_ratio, aligned=True)
        for x, rows, scale in zip(maps, chosen, scales, strict=True)
    ]
    order = torch.cat(chosen).argsort().expand_as(levels)  # export cannot work out its length
    out = torch.cat(pooled).index_select(0, order).to(maps[0].dtype)
    return out if dispatch.exporting() else out.contiguous(memory_format=torch.channels_last)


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
        rows, down = cpu.axis_matrix(boxes[chosen, 1::2], size[0], mask.shape[0])
        columns, across = cpu.axis_matrix(boxes[chosen, ::2], size[1], mask.shape[1])
        out[chosen] = down.contiguous() @ mask[rows, columns].to(boxes.dtype) @ across.mT
    tied = ((out - 0.5).abs() < _TIE).flatten(1).any(dim=1)
    for owner in owners[tied].unique().tolist():
        chosen = tied & (owners == owner)
        out[chosen] = _sampled(masks[owner, None], boxes[chosen], owners[chosen] * 0, size)
    return out
