"""Whole detectors, whose prediction is written once for mmdet's API, tiling and export."""

from typing import Any

import numpy as np
import torch
from mmdet.models import detectors
from mmdet.structures import DetDataSample, SampleList
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.heads.detection.roi_heads import CascadeRoIHead, StandardRoIHead
from swin_mm.heads.detection.rpn import RPNHead
from swin_mm.ops.host import recycling
from swin_mm.ops.masks import encode_mask, expand_masks, paste_masks
from swin_mm.registry import MODELS


class FastDetector(detectors.TwoStageDetector):
    """Set `rle_masks` to get a list of COCO RLEs in place of mmdet's (N, H, W) mask tensor."""

    rle_masks = False

    @property
    def can_detect(self) -> bool:
        """Whether `detect` covers the model. If not, `predict` runs mmdet's code."""
        return (
            self.with_rpn
            and type(self.rpn_head) is RPNHead
            and self.rpn_head.can_propose
            and type(self.roi_head) in (StandardRoIHead, CascadeRoIHead)
            and self.roi_head.can_detect
        )

    @torch.no_grad()
    @recycling()
    def detect(
        self, inputs: Tensor, image_size: Tensor, scale: Tensor, min_score: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The objects in one image, best first, by tensor operations that trace at any size.

        Args:
            inputs: (1, 3, H, W), normalised and padded.
            image_size: (h, w) before padding.
            scale: (x, y), from the original image to `inputs`.
            min_score: a scalar in place of the config's `score_thr`.

        Returns:
            Boxes (N, 4) in the original image, scores, labels, and each box's mask probabilities
            (N, 28, 28), or None without a mask head.
        """
        if not self.can_detect:
            raise UserError("`detect` covers only swin_mm's usual R-CNN heads. Call `predict`.")
        if len(inputs) != 1:
            raise UserError(f"`detect` takes one image, not {len(inputs)}. Call it for each.")
        x, rpn = self.extract_feat(inputs), self.rpn_head
        proposals, _ = rpn.propose(*rpn(x), image_size, rpn.test_cfg)
        boxes, scores, labels, masks = self.roi_head.detect(x, proposals, image_size, min_score)
        return boxes / scale.repeat(2), scores, labels, masks

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Any]:
        """As mmdet's, which copies every mask of the batch to give the RPN a single class."""
        if not self.can_detect:
            return super().loss(batch_inputs, batch_data_samples)
        unlabelled = [sample.new() for sample in batch_data_samples]
        for sample in unlabelled:
            boxes, labels = sample.gt_instances.bboxes, sample.gt_instances.labels
            sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.zeros_like(labels))
        x, cfg = self.extract_feat(batch_inputs), self.train_cfg.get("rpn_proposal")
        losses, proposals = self.rpn_head.loss_and_predict(x, unlabelled, cfg)
        return losses | self.roi_head.loss(x, proposals, batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        """As mmdet's, but each image runs without the padding that its batch added."""
        for inputs, sample in zip(batch_inputs.split(1), batch_data_samples, strict=True):
            height, width = sample.get("pad_shape", inputs.shape[2:])[:2]
            inputs = inputs[..., :height, :width]
            if rescale and self.can_detect and sample.get("proposals") is None:
                self.add_pred_to_datasample([sample], [self._instances(inputs, sample)])
            else:
                super().predict(inputs, [sample], rescale)
        return batch_data_samples

    def _instances(self, inputs: Tensor, sample: DetDataSample) -> InstanceData:
        image_size, scale = (
            torch.tensor(pair, dtype=torch.float32, device=inputs.device)
            for pair in (sample.img_shape[:2], sample.scale_factor)
        )
        boxes, scores, labels, probabilities = self.detect(inputs, image_size, scale)
        found: dict[str, Any] = {"bboxes": boxes, "scores": scores, "labels": labels}
        if probabilities is not None:
            size, threshold = sample.ori_shape[:2], self.roi_head.test_cfg.mask_thr_binary
            crops = paste_masks(probabilities, boxes, size, threshold)
            if self.rle_masks:
                found["masks"] = [encode_mask(crop, size) for crop in crops]
            else:
                dtype = bool if threshold >= 0 else np.uint8
                found["masks"] = expand_masks(crops, size, dtype, boxes.device)
        return InstanceData(**found)


@MODELS.register_module()
class MaskRCNN(FastDetector, detectors.MaskRCNN):
    pass


@MODELS.register_module()
class CascadeRCNN(FastDetector, detectors.CascadeRCNN):
    pass
