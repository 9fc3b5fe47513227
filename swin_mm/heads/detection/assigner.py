"""Matching anchors to objects."""

from typing import Any

import torch
from mmdet.models.task_modules import assigners
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.ops.boxes import best_overlaps


class AnchorAssigner(assigners.MaxIoUAssigner):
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
