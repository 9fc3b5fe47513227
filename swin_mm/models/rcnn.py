"""Faster, Mask and Cascade R-CNN."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from swin_mm.config_parts import each
from swin_mm.models.detector import Detector, keep_anchors, use_group_norm
from swin_mm.models.family import ClassLayer, Plan, Rates
from swin_mm.registry import FAMILIES


@FAMILIES.register_module()
class RCNN(Detector):
    types = "FasterRCNN", "MaskRCNN", "CascadeRCNN"
    class_layers = {**Detector.class_layers, "fc_cls": ClassLayer(spare=1, tells_count=True)}

    def count_classes(self, state: Mapping[str, Tensor]) -> int | None:
        losses = (str(head.get("loss_cls", {}).get("type")) for head in self.heads())
        has_more_rows = any(loss.endswith("SeesawLoss") for loss in losses)
        return None if has_more_rows else super().count_classes(state)

    def adapt(self, plan: Plan) -> None:
        model, roi_head = self.model, self.model.roi_head
        if plan.data.task == "box":
            roi_head.update(mask_roi_extractor=None, mask_head=None)
        use_group_norm(model.neck, "neck", plan)
        for head in each(roi_head.get("mask_head")):
            use_group_norm(head, "mask_head", plan)
        for head in each(roi_head.bbox_head):
            head.update(reg_decoded_bbox=True, loss_bbox=dict(type="GIoULoss", loss_weight=10.0))
            if head.get("norm_cfg"):
                use_group_norm(head, "bbox_head", plan)

        anchors = model.rpn_head.anchor_generator
        if plan.start is None:
            # Two sizes a level: stride 4 must reach the small objects, and stride 64 the large.
            small, large = np.percentile(plan.sides, [5, 95])
            low = int(np.clip(round(small / 4), 2, 8))
            anchors.scales = [low, int(np.clip(round(large / 64), math.ceil(1.4 * low), 12))]
        keep_anchors(model.rpn_head, "rpn_head", plan)
        if plan.halves:  # few anchors overlap a small object by the usual 0.7
            model.train_cfg.rpn.assigner.pos_iou_thr = 0.5

        if plan.data.has_ignored_regions:
            for stage in [model.train_cfg.rpn, *each(model.train_cfg.rcnn)]:
                stage.assigner.ignore_iof_thr = 0.5  # they are not background
        for stage in each(model.train_cfg.rcnn):
            stage.sampler.num = int(np.clip(16 * plan.usual, 128, 512))
        for proposals in (model.train_cfg.rpn_proposal, model.test_cfg.rpn):
            proposals.update(nms_pre=max(1000, 8 * plan.most), max_per_img=max(300, 4 * plan.most))
        model.test_cfg.rcnn.max_per_img = max(100, 2 * plan.most)

    def rates(self, pretrained: bool) -> Rates:
        last_layers = dict.fromkeys(("rpn_cls", "rpn_reg", "fc_cls", "fc_reg"), 0.0)
        return Rates(
            backbone=0.25 if pretrained else 1.0,
            power=0.5,  # detectors need the rate for longer
            multiples={"conv_logits": 5.0} if self.task == "instance" else {},
            muon={"_head": 3.0, "neck": 3.0, **last_layers},
        )
