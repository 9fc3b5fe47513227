"""RetinaNet, with a prediction by tensor operations alone."""

from typing import Any

import torch
from mmdet.models import dense_heads, detectors
from mmdet.models.task_modules import AnchorGenerator
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.heads.detection.assigner import accelerate_assigner
from swin_mm.heads.detection.boxes import (
    batched_nms,
    can_decode,
    decode,
    highest,
    per_anchor,
    sigmoid,
)
from swin_mm.heads.detection.samples import detect_each
from swin_mm.ops.conv import accelerate
from swin_mm.ops.cpu.host import recycling
from swin_mm.ops.precision import upcast
from swin_mm.registry import MODELS


@MODELS.register_module()
class RetinaNet(detectors.RetinaNet):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        accelerate(self.bbox_head)
        accelerate_assigner(getattr(self.bbox_head, "assigner", None))

    @property
    def can_detect(self) -> bool:
        head = self.bbox_head
        if type(head) is not dense_heads.RetinaHead or not head.use_sigmoid_cls:
            return False
        anchors = head.prior_generator
        plain = type(anchors) is AnchorGenerator and not anchors.use_box_type
        return plain and can_decode(head.bbox_coder) and head.cls_out_channels == head.num_classes

    @torch.no_grad()
    @recycling()
    def detect(
        self, inputs: Tensor, image_size: Tensor, scale: Tensor, min_score: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `FastDetector.detect`, without masks."""
        head, cfg, candidates = self.bbox_head, self.test_cfg, []
        logits, deltas = head(self.extract_feat(inputs))
        sizes = [level.shape[2:] for level in logits]
        anchors = head.prior_generator.grid_priors(sizes, torch.float32, inputs.device)
        for logit, delta, priors in zip(logits, deltas, anchors, strict=True):
            score = sigmoid(upcast(per_anchor(logit, 1)))[..., 0]  # (1, anchors · classes)
            best = highest(score, cfg.get("nms_pre", -1))[0]
            own, label = best // head.num_classes, best % head.num_classes
            candidates.append((priors[own], per_anchor(delta, 4)[0, own], score[0, best], label))
        priors, offsets, scores, labels = map(torch.cat, zip(*candidates, strict=True))
        boxes = decode(head.bbox_coder, priors, offsets, image_size) / scale.repeat(2)
        sides, least = boxes[:, 2:] - boxes[:, :2], cfg.get("min_bbox_size", -1)
        kept = ((scores > min_score) & (sides[:, 0] > least) & (sides[:, 1] > least)).nonzero()[
            :, 0
        ]
        boxes, scores, labels = boxes[kept], scores[kept], labels[kept]
        kept, scores = batched_nms(boxes, scores, labels, cfg["nms"], cfg["max_per_img"])
        return boxes[kept], scores, labels[kept]

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        if not (self.can_detect and rescale):
            return super().predict(batch_inputs, batch_data_samples, rescale)
        for sample, (boxes, scores, labels) in detect_each(self, batch_inputs, batch_data_samples):
            sample.pred_instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        return batch_data_samples
