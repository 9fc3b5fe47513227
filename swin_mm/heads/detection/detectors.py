"""Whole detectors, whose prediction is written once for mmdet's API, tiling and export."""

from itertools import groupby
from typing import Any

import torch
from mmdet.models import detectors
from mmdet.structures import DetDataSample, SampleList
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.heads.detection.roi_heads import CascadeRoIHead, StandardRoIHead
from swin_mm.heads.detection.rpn import RPNHead
from swin_mm.ops.cpu.host import recycling
from swin_mm.ops.masks import encode_mask, paste_masks, whole_masks
from swin_mm.ops.precision import constant, upcast
from swin_mm.registry import MODELS

type Found = tuple[Tensor, Tensor, Tensor, Tensor | None]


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

    def detect(
        self, inputs: Tensor, image_size: Tensor, scale: Tensor, min_score: Tensor | None = None
    ) -> Found:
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
        return self._detect_each(inputs, image_size[None], scale[None], min_score)[0]

    @torch.no_grad()
    @recycling()
    def _detect_each(
        self, inputs: Tensor, sizes: Tensor, scales: Tensor, min_score: Tensor | None = None
    ) -> list[Found]:
        x, rpn, found = self.extract_feat(inputs), self.rpn_head, []
        for i, (proposals, _) in enumerate(rpn.propose(*rpn(x), sizes, rpn.test_cfg)):
            pyramid = [level[i : i + 1] for level in x]
            boxes, *rest = self.roi_head.detect(pyramid, proposals, sizes[i], min_score)
            found.append((boxes / scales[i].repeat(2), *rest))
        return found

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

        def kind(i: int) -> tuple:
            """A GPU takes neighbours of one kind together; a CPU's cache prefers one image."""
            sample = batch_data_samples[i]
            ours = rescale and self.can_detect and sample.get("proposals") is None
            size = sample.get("pad_shape", batch_inputs.shape[2:])[:2]
            return ours, *size, i * batch_inputs.is_cpu

        for (ours, height, width, _), group in groupby(range(len(batch_inputs)), kind):
            run = slice((indices := list(group))[0], indices[-1] + 1)
            inputs, samples = batch_inputs[run, :, :height, :width], batch_data_samples[run]
            if not ours:
                super().predict(inputs, samples, rescale)
                continue
            facts = [(s.img_shape[:2], s.scale_factor) for s in samples]
            found = self._detect_each(inputs, *constant(facts, upcast(inputs[:0])).unbind(1))
            instances = list(map(self._instances, found, samples, strict=True))
            self.add_pred_to_datasample(samples, instances)
        return batch_data_samples

    def _instances(self, found: Found, sample: DetDataSample) -> InstanceData:
        boxes, scores, labels, probabilities = found
        instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        if probabilities is not None:
            size = sample.ori_shape[:2]
            pasting = probabilities, boxes, size, self.roi_head.test_cfg.mask_thr_binary
            if self.rle_masks:
                instances.masks = [encode_mask(crop, size) for crop in paste_masks(*pasting)]
            else:
                instances.masks = whole_masks(*pasting)
        return instances


@MODELS.register_module()
class MaskRCNN(FastDetector, detectors.MaskRCNN):
    pass


@MODELS.register_module()
class CascadeRCNN(FastDetector, detectors.CascadeRCNN):
    pass
