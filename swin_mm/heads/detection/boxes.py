"""Decoding and suppression by mmdet's settings, in a form that can be exported."""

from collections.abc import Mapping
from typing import Any

import torch
from mmcv import ops
from mmdet.models.task_modules.coders import DeltaXYWHBBoxCoder
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.ops.boxes import apply_deltas, clip, survivors
from swin_mm.ops.precision import upcast


def can_decode(coder: Any) -> bool:
    return type(coder) is DeltaXYWHBBoxCoder and not (coder.add_ctr_clamp or coder.use_box_type)


def decode(coder: DeltaXYWHBBoxCoder, priors: Tensor, deltas: Tensor, image_size: Tensor) -> Tensor:
    boxes = apply_deltas(priors, upcast(deltas), coder.means, coder.stds)
    return clip(boxes, image_size) if coder.clip_border else boxes


def batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, nms: Mapping[str, Any], limit: int
) -> tuple[Tensor, Tensor]:
    """NMS within each group: indices and scores, best first; at most `limit`, if positive."""
    known = {"type", "iou_threshold", "class_agnostic", "split_thr"}
    plain = nms.get("type", "nms") == "nms" and known.issuperset(nms)
    if torch.compiler.is_exporting() and not plain:
        raise UserError(f"Only plain NMS can be exported, not {dict(nms)}. Change test_cfg.")
    if plain:
        if not nms.get("class_agnostic"):  # move the groups apart, as mmcv does
            span = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1  # there may be none
            boxes = boxes + (groups.to(boxes.dtype) * span)[:, None]
        keep = survivors(boxes, scores, nms["iou_threshold"], limit)
        return keep, scores[keep]
    keep = groups
    if len(boxes):
        found, keep = ops.batched_nms(boxes, scores, groups, nms)
        scores = found[:, -1]
    return (keep[:limit], scores[:limit]) if limit > 0 else (keep, scores)
