"""Decoding and suppression by mmdet's settings, in a form that can be exported."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmcv import ops
from mmdet.models.task_modules.coders import DeltaXYWHBBoxCoder
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.ops import dispatch
from swin_mm.ops.boxes import apply_deltas, clip, survivors
from swin_mm.ops.precision import upcast


def sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime's own is exact only to about 1e-7, which reorders a trained RPN's low scores."""
    return 1 / (1 + torch.exp(-x)) if torch.compiler.is_exporting() else x.sigmoid()


def highest(scores: Tensor, count: int) -> Tensor:
    """The places of each row's first `count`, if positive, in a stable descending sort."""
    if dispatch.plain_cpu(scores) and len(scores) == 1 and 0 < count < scores.shape[1]:
        values = scores[0].detach().numpy()
        rivals = torch.from_numpy(np.flatnonzero(~(values < np.partition(values, -count)[-count])))
        return rivals[scores[:, rivals].argsort(descending=True, stable=True)[:, :count]]
    order = scores.sort(descending=True).indices
    return order[:, :count] if count > 0 else order


def per_anchor(level: Tensor, width: int) -> Tensor:
    """(N, shapes · width, H, W) -> (N, H · W · shapes, width)."""
    return level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width)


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
