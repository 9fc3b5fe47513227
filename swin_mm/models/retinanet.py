"""RetinaNet."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from swin_mm.models.detector import Detector, keep_anchors, use_group_norm
from swin_mm.models.family import ClassLayer, Plan, Rates
from swin_mm.registry import FAMILIES


@FAMILIES.register_module()
class RetinaNet(Detector):
    types = ("RetinaNet",)
    class_layers: Mapping[str, ClassLayer] = {"retina_cls": ClassLayer()}

    def count_classes(self, state: Mapping[str, Tensor]) -> int | None:
        scores, offsets = (state.get(f"bbox_head.retina_{name}.bias") for name in ("cls", "reg"))
        return None if scores is None or offsets is None else 4 * len(scores) // len(offsets)

    def adapt(self, plan: Plan) -> None:
        model, head = self.model, self.model.bbox_head
        use_group_norm(model.neck, "neck", plan)
        use_group_norm(head, "bbox_head", plan)
        head.update(reg_decoded_bbox=True, loss_bbox=dict(type="GIoULoss", loss_weight=2.0))
        if plan.start is None:  # the finest level must reach the small objects
            small = np.percentile(plan.sides, 5) / min(head.anchor_generator.strides)
            head.anchor_generator.octave_base_scale = int(np.clip(round(small), 1, 4))
        keep_anchors(head, "bbox_head", plan)
        if plan.data.has_ignored_regions:
            model.train_cfg.assigner.ignore_iof_thr = 0.5  # they are not background
        model.test_cfg.update(
            nms_pre=max(1000, 30 * plan.most), max_per_img=max(100, 2 * plan.most)
        )

    def rates(self, pretrained: bool) -> Rates:
        return Rates(
            backbone=0.25 if pretrained else 1.0,
            power=0.5,
            muon={"_head": 3.0, "neck": 3.0, "retina_cls": 0.0, "retina_reg": 0.0},
        )
