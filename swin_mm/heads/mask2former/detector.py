"""Mask2Former for instances."""

from typing import Any

import torch
from mmdet.models import detectors
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.heads.detection.samples import detect_each
from swin_mm.heads.mask2former.decoders import decode_queries, is_usual, mask_logits
from swin_mm.heads.mask2former.losses import losses
from swin_mm.ops.conv import accelerate
from swin_mm.ops.cpu.host import recycling
from swin_mm.ops.pixels import resize_masks
from swin_mm.ops.precision import constant
from swin_mm.registry import MODELS

_STRIDE = 4


@MODELS.register_module()
class Mask2Former(detectors.Mask2Former):
    """A panoptic one gets the faster losses, and predicts by mmdet's code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_usual = is_usual(accelerate(self.panoptic_head))
        only_things = not (self.num_stuff_classes or self.test_cfg.get("panoptic_on", True))
        self.can_detect = self.is_usual and only_things

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        if not self.is_usual:
            return super().loss(batch_inputs, batch_data_samples)
        objects = [sample.gt_instances for sample in batch_data_samples]
        regions = [sample.get("gt_sem_seg") for sample in batch_data_samples]
        truths = self.panoptic_head.preprocess_gt(objects, regions)
        return losses(self.panoptic_head, self.extract_feat(batch_inputs), truths)

    @torch.no_grad()
    @recycling()
    def detect(
        self, inputs: Tensor, image_size: Tensor, scale: Tensor, min_score: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Rough boxes, class probabilities, labels, and (N, H / 4, W / 4) logits of the input."""
        pixels, outputs = decode_queries(self.panoptic_head, self.extract_feat(inputs))
        classes, filters = (part[0] for part in outputs[-1])
        scores = classes.softmax(dim=1)[:, :-1].flatten()
        scores, best = scores.topk(min(self.test_cfg.get("max_per_image", 100), len(scores)))
        tokens = pixels[0].permute(1, 2, 0).flatten(0, 1)
        masks = mask_logits(filters[best // self.num_classes], tokens).unflatten(
            1, pixels.shape[2:]
        )
        near, far = [], []
        for axis in (1, 2):  # x, then y
            is_empty = masks.amax(dim=axis) <= 0
            cells = torch.arange(is_empty.shape[1], device=masks.device).float().expand_as(is_empty)
            near.append(cells.masked_fill(is_empty, torch.inf).amin(dim=1))
            far.append(cells.masked_fill(is_empty, -1).amax(dim=1) + 1)
        corners = _STRIDE * torch.stack([*near, *far], dim=1)
        boxes = corners.minimum(image_size.flip(0).repeat(2)) / scale.repeat(2)
        kept = ((scores > min_score) & (far[0] > 0)).nonzero()[:, 0]
        return boxes[kept], scores[kept], (best % self.num_classes)[kept], masks[kept]

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        """As mmdet's, but best first, and without the empty masks that it scores 0."""
        if not (self.can_detect and rescale):
            return super().predict(batch_inputs, batch_data_samples, rescale)
        for sample, outputs in detect_each(self, batch_inputs, batch_data_samples):
            _, scores, labels, logits = outputs
            size, found = sample.ori_shape[:2], InstanceData(scores=scores, labels=labels)
            found.masks = torch.zeros(len(found), *size, dtype=torch.bool, device=logits.device)
            boxes, shares = [], []
            resized = resize_masks(logits, batch_inputs.shape[2:], sample.img_shape[:2], size)
            for mask, (crop, share) in zip(found.masks, resized, strict=True):
                crop.region(mask).copy_(torch.from_numpy(crop.pixels))
                boxes.append(crop.box)
                shares.append(share)
            found.bboxes = constant(boxes, scores).view(-1, 4)
            found.scores = scores * constant(shares, scores)
            order = found.scores.argsort(descending=True, stable=True)
            sample.pred_instances = found[order[: int(found.scores.count_nonzero())]]
        return batch_data_samples
