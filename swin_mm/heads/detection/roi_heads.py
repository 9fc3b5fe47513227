"""The second stage of Mask R-CNN and the three of Cascade R-CNN."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import roi_heads
from mmdet.models.task_modules import SamplingResult
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor, nn

from swin_mm.heads.detection.assigner import accelerate_assigner
from swin_mm.heads.detection.box_head import PLAIN_BOX_HEADS, accelerate_box_head
from swin_mm.heads.detection.boxes import batched_nms, can_decode, decode
from swin_mm.heads.detection.extractor import SingleRoIExtractor
from swin_mm.heads.detection.mask_head import FCNMaskHead
from swin_mm.ops.precision import upcast
from swin_mm.registry import MODELS

_BOXES_AT_ONCE, _MASKS_AT_ONCE = 1024, 256  # so that memory does not grow with the caps


def _in_batches(layer: Callable[..., Tensor], limit: int, *rows: Tensor) -> Tensor:
    """Run a layer that treats each row by itself, on any number of rows."""
    if torch.compiler.is_exporting():  # a spare row: ONNX Runtime cannot reshape an empty batch
        return layer(*(torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in rows))[:-1]
    if len(rows[0]) <= limit:
        return layer(*rows)
    return torch.cat(list(map(layer, *(x.split(limit) for x in rows), strict=True)))


def _pool(extractor: Any, x: Sequence[Tensor], rois: Tensor) -> Tensor:
    return extractor(x[: extractor.num_inputs], rois)


def _box_outputs(extractor: Any, head: Any, x: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Each box's logits, then its deltas."""
    return upcast(torch.cat(head(_pool(extractor, x, F.pad(boxes, (1, 0)))), dim=1))


def _mask(extractor: Any, head: Any, x: Sequence[Tensor], boxes: Tensor, labels: Tensor) -> Tensor:
    return head.class_logits(_pool(extractor, x, F.pad(boxes, (1, 0))), labels).sigmoid()


def _regress(head: Any, boxes: Tensor, deltas: Tensor, labels: Tensor, size: Tensor) -> Tensor:
    """Refine each box by the deltas of its label."""
    if not head.reg_class_agnostic:
        deltas = deltas.gather(1, labels[:, None] * 4 + torch.arange(4, device=labels.device))
    return decode(head.bbox_coder, boxes, deltas, size)


class FastRoIHead(nn.Module):
    """What both RoI heads share. Mask R-CNN's is a cascade of one stage."""

    bbox_assigner: Any
    bbox_head: Any
    test_cfg: Any
    train_cfg: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for _, head in self._stages("bbox"):
            accelerate_box_head(head)
        stages = self.bbox_assigner
        for assigner in stages if isinstance(stages, list) else [stages]:
            accelerate_assigner(assigner)

    def _stages(self, branch: str) -> list[tuple[Any, Any]]:
        """The extractor and the head of each stage of the 'bbox' or 'mask' branch."""
        extractor, head = (getattr(self, f"{branch}_{x}", None) for x in ("roi_extractor", "head"))
        if isinstance(head, nn.ModuleList) and extractor is not None:
            return list(zip(extractor, head, strict=True))
        return [] if head is None else [(extractor, head)]

    @property
    def can_detect(self) -> bool:
        """Whether `detect` covers this head's parts and options."""
        boxes, masks = self._stages("bbox"), self._stages("mask")
        return (
            not self.with_shared_head
            and all(type(pool) is SingleRoIExtractor and pool.is_plain for pool, _ in boxes + masks)
            and all(type(head) is FCNMaskHead for _, head in masks)
            and all(
                type(head) in PLAIN_BOX_HEADS
                and head.with_reg
                and can_decode(head.bbox_coder)
                and not (head.custom_cls_channels or head.custom_activation)
                for _, head in boxes
            )
        )

    def detect(
        self, x: Sequence[Tensor], boxes: Tensor, image_size: Tensor, min_score: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Boxes, scores, labels and mask probabilities, from one image's pyramid and proposals."""
        stages, cfg, logits = self._stages("bbox"), self.test_cfg, []
        for stage, (extractor, head) in enumerate(stages, 1):
            outputs = _in_batches(partial(_box_outputs, extractor, head, x), _BOXES_AT_ONCE, boxes)
            logits.append(outputs[:, : head.num_classes + 1])
            deltas = outputs[:, head.num_classes + 1 :]
            if stage < len(stages):
                boxes = _regress(head, boxes, deltas, logits[-1][:, :-1].argmax(dim=1), image_size)
        scores = _mean(logits).softmax(dim=1)[:, :-1]
        likely = (scores > (cfg.score_thr if min_score is None else min_score)).nonzero()
        rows, labels = likely[:, 0], likely[:, 1]
        boxes = _regress(head, boxes[rows], deltas[rows], labels, image_size)
        keep, scores = batched_nms(boxes, scores[rows, labels], labels, cfg.nms, cfg.max_per_img)
        boxes, labels = boxes[keep], labels[keep]
        masks = [
            _in_batches(partial(_mask, *stage, x), _MASKS_AT_ONCE, boxes, labels)
            for stage in self._stages("mask")
        ]
        return boxes, scores, labels, _mean(masks) if masks else None

    def _bbox_forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Under autocast, the losses and the refined boxes still get float32."""
        results = super()._bbox_forward(*args, **kwargs)  # type: ignore[misc]
        for name in ("cls_score", "bbox_pred"):
            if isinstance(results[name], Tensor):
                results[name] = upcast(results[name])
        return results

    def _mask_loss(
        self,
        stage: int,
        x: Sequence[Tensor],
        samples: Sequence[SamplingResult],
        objects: Sequence[InstanceData],
        cfg: Any,
    ) -> dict[str, Any] | None:
        """The mask loss from one class's logits, or None where the stock one must run."""
        extractor, head = self._stages("mask")[stage]
        if self.with_shared_head or type(head) is not FCNMaskHead or not head.scores_one_class:
            return None
        features = _pool(extractor, x, bbox2roi([sample.pos_priors for sample in samples]))
        return {"loss_mask": head.class_loss(features, samples, objects, cfg)}


def _mean(stages: Sequence[Tensor]) -> Tensor:
    return sum(stages[1:], stages[0]) / len(stages)


@MODELS.register_module()
class StandardRoIHead(FastRoIHead, roi_heads.StandardRoIHead):
    def mask_loss(
        self,
        x: Sequence[Tensor],
        sampling_results: Sequence[SamplingResult],
        bbox_feats: Tensor,
        batch_gt_instances: Sequence[InstanceData],
    ) -> dict[str, Any]:
        fast = self._mask_loss(0, x, sampling_results, batch_gt_instances, self.train_cfg)
        return fast or super().mask_loss(x, sampling_results, bbox_feats, batch_gt_instances)


@MODELS.register_module()
class CascadeRoIHead(FastRoIHead, roi_heads.CascadeRoIHead):
    def mask_loss(
        self,
        stage: int,
        x: Sequence[Tensor],
        sampling_results: Sequence[SamplingResult],
        batch_gt_instances: Sequence[InstanceData],
    ) -> dict[str, Any]:
        arguments = stage, x, sampling_results, batch_gt_instances
        return self._mask_loss(*arguments, self.train_cfg[stage]) or super().mask_loss(*arguments)
