"""Matching anchors and proposals to objects."""

from typing import Any

import torch
from mmdet.models.task_modules import assigners
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.ops.boxes import best_overlaps


class MaxIoUAssigner(assigners.MaxIoUAssigner):
    """mmdet's rules for all objects at once. Its own loop waits for a GPU twice for each."""

    def assign_wrt_overlaps(self, overlaps: Tensor, gt_labels: Tensor) -> assigners.AssignResult:
        if not (
            overlaps.numel() and self.gt_max_assign_all and isinstance(self.neg_iou_thr, float)
        ):
            return super().assign_wrt_overlaps(overlaps, gt_labels)
        best, nearest = overlaps.max(dim=0)  # of (objects, boxes); ignored boxes hold -1
        background = (best >= 0) & (best < self.neg_iou_thr)
        matches = torch.where(best >= self.pos_iou_thr, nearest + 1, background.long() - 1)
        if self.match_low_quality:  # each object claims its best boxes, and the last claim holds
            tops = overlaps.amax(dim=1, keepdim=True)
            claims = (overlaps == tops) & (tops >= self.min_pos_iou)
            claimed, from_end = claims.flip(0).max(dim=0)
            matches = torch.where(claimed, len(overlaps) - from_end, matches)
        labels = torch.where(matches > 0, gt_labels[(matches - 1).clamp(min=0)], -1)
        return assigners.AssignResult(len(overlaps), matches, best, labels)


class AnchorAssigner(MaxIoUAssigner):
    """mmdet's rules, run on the few anchors that overlap an object enough for any to apply.

    The rest are background, so the matrix of all anchors against all objects is never built.
    """

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **kwargs: Any,
    ) -> assigners.AssignResult:
        anchors, objects = pred_instances.priors, gt_instances.bboxes
        plain = (
            isinstance(anchors, Tensor)
            and isinstance(objects, Tensor)
            and isinstance(self.neg_iou_thr, float)
            and type(self.iou_calculator) is assigners.BboxOverlaps2D
            and self.iou_calculator.dtype is None
            and self.perm_repeat_gt_cfg is None
        )
        ignores = self.ignore_iof_thr > 0 and gt_instances_ignore
        if ignores or not plain or not len(objects):
            return super().assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)
        best = best_overlaps(anchors.to(torch.result_type(anchors, objects)), objects)
        lowest = min(self.neg_iou_thr, self.pos_iou_thr, self.min_pos_iou)
        near = (best >= 0.99 * lowest).nonzero()[:, 0]  # the margin is for rounding
        found = super().assign(InstanceData(priors=anchors[near]), gt_instances)
        matches = near.new_zeros(len(anchors)).index_copy_(0, near, found.gt_inds)
        labels = near.new_full((len(anchors),), -1).index_copy_(0, near, found.labels)
        return assigners.AssignResult(len(objects), matches, best, labels)


def accelerate_assigner(assigner: Any, ours: type = MaxIoUAssigner) -> None:
    """Turn mmdet's own `MaxIoUAssigner` into ours, in place."""
    if type(assigner) is assigners.MaxIoUAssigner:
        assigner.__class__ = ours
