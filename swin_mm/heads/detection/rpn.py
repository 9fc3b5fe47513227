"""The region proposal network."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import dense_heads
from mmdet.models.task_modules import AnchorGenerator, RandomSampler
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.heads.detection.assigner import AnchorAssigner, accelerate_assigner
from swin_mm.heads.detection.boxes import (
    batched_nms,
    can_decode,
    decode,
    highest,
    per_anchor,
    sigmoid,
)
from swin_mm.ops.conv import accelerate, conv3x3, pointwise_conv
from swin_mm.ops.cpu.matmul import linear
from swin_mm.ops.precision import constant, upcast
from swin_mm.registry import MODELS


@MODELS.register_module()
class RPNHead(dense_heads.RPNHead):
    """mmdet's RPN. Its loss reads a few hundred anchors, so only those get a backward pass."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        accelerate(self)
        if self.train_cfg:
            accelerate_assigner(self.assigner, AnchorAssigner)

    @property
    def can_propose(self) -> bool:
        """Whether `propose` covers this head's options."""
        anchors = self.prior_generator
        plain = type(anchors) is AnchorGenerator and not anchors.use_box_type
        return plain and can_decode(self.bbox_coder)

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.num_convs > 1:
            hidden = self.rpn_conv(x).relu()
        else:
            hidden = conv3x3(x, self.rpn_conv.weight, self.rpn_conv.bias, relu=True)
        return self._outputs(hidden.permute(0, 2, 3, 1))

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Both 1×1 convolutions of (N, H, W, C) features in one product, as (N, ·, H, W)."""
        cls, reg = self.rpn_cls, self.rpn_reg
        weight, bias = torch.cat([cls.weight, reg.weight]), torch.cat([cls.bias, reg.bias])
        out = upcast(pointwise_conv(hidden, weight.flatten(1), bias)).permute(0, 3, 1, 2)
        return out[:, : cls.out_channels], out[:, cls.out_channels :]

    def propose(
        self,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        image_sizes: Tensor,
        cfg: Mapping[str, Any],
    ) -> list[tuple[Tensor, Tensor]]:
        """Each image's proposals and their scores, from the (N, ·, H, W) outputs of each level."""
        sizes = [level.shape[2:] for level in logits]
        anchors = self.prior_generator.grid_priors(sizes, logits[0].dtype, logits[0].device)
        candidates = []
        for level, (logit, delta) in enumerate(zip(logits, deltas, strict=True)):
            logit = per_anchor(logit, self.cls_out_channels)
            score = (sigmoid(logit) if self.use_sigmoid_cls else logit.softmax(dim=2))[..., 0]
            best = highest(score, cfg.get("nms_pre", -1))  # (N, candidates)
            own = best + torch.arange(len(score), device=best.device)[:, None] * score.shape[1]
            delta, score = per_anchor(delta, 4).flatten(0, 1)[own], score.flatten()[own]
            candidates.append((anchors[level][best], delta, score, torch.full_like(best, level)))
        priors, offsets, *rest = (torch.cat(part, dim=1) for part in zip(*candidates, strict=True))
        decoded, proposals = decode(self.bbox_coder, priors, offsets, image_sizes), []
        for boxes, scores, levels in zip(decoded, *rest, strict=True):
            if (least := cfg.get("min_bbox_size", -1)) >= 0:
                sides = boxes[:, 2:] - boxes[:, :2]
                large = ((sides[:, 0] > least) & (sides[:, 1] > least)).nonzero()[:, 0]
                boxes, scores, levels = boxes[large], scores[large], levels[large]
            keep, scores = batched_nms(boxes, scores, levels, cfg["nms"], cfg["max_per_img"])
            proposals.append((boxes[keep], scores))
        return proposals

    def loss_and_predict(
        self,
        x: Sequence[Tensor],
        batch_data_samples: SampleList,
        proposal_cfg: Mapping[str, Any] | None = None,
    ) -> tuple[dict[str, list[Tensor]], list[InstanceData]]:
        if not (self.can_propose and self.num_convs == 1 and type(self.sampler) is RandomSampler):
            return super().loss_and_predict(x, batch_data_samples, proposal_cfg)
        proposals, cfg = [], proposal_cfg or self.test_cfg
        step = 1 if x[0].is_cpu else len(batch_data_samples)  # a CPU's cache prefers one image
        with torch.no_grad():
            for start in range(0, len(batch_data_samples), step):
                run = slice(start, start + step)
                logits, deltas = self([level[run] for level in x])
                sizes = constant([s.img_shape[:2] for s in batch_data_samples[run]], logits[0])
                for boxes, scores in self.propose(logits, deltas, sizes, cfg):
                    labels = torch.zeros_like(scores, dtype=torch.long)
                    proposals.append(InstanceData(bboxes=boxes, scores=scores, labels=labels))
        return self._sampled_losses(x, batch_data_samples), proposals

    def _sampled_losses(self, x: Sequence[Tensor], samples: SampleList) -> dict[str, list[Tensor]]:
        """The stock losses, summed over the levels, of the anchors whose weight is not zero."""
        objects, ignored, metas = unpack_gt_instances(samples)
        anchors, valid = self.get_anchors([level.shape[2:] for level in x], metas, x[0].device)
        *targets, count = self.get_targets(anchors, valid, objects, metas, ignored)
        levels = []
        for features, priors, *level_targets in zip(x, anchors[0], *targets, strict=True):
            image, anchor = level_targets[1].nonzero(as_tuple=True)
            patches = _patches(features, image, anchor // self.num_base_priors)
            chosen = (target[image, anchor] for target in level_targets)
            levels.append((patches, anchor, priors[anchor], *chosen))
        patches, anchor, *rest = map(torch.cat, zip(*levels, strict=True))
        weight = self.rpn_conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = linear(patches, weight, self.rpn_conv.bias).relu()
        own = torch.arange(len(anchor), device=anchor.device), anchor % self.num_base_priors
        outputs = (  # each (K, ·, 1, 1)
            out.unflatten(1, (self.num_base_priors, -1))[own]
            for out in self._outputs(hidden[:, None, None])
        )
        cls, bbox = self.loss_by_feat_single(*outputs, *rest, count)
        return {"loss_rpn_cls": [cls], "loss_rpn_bbox": [bbox]}


def _patches(x: Tensor, image: Tensor, place: Tensor) -> Tensor:
    """(K, 3 · 3 · C): the zero-padded neighbourhoods of K pixels of the map `x`."""
    (height, width), steps = x.shape[2:], torch.arange(-1, 2, device=x.device)
    place = place[:, None, None]
    rows, columns = place // width + steps[:, None], place % width + steps  # (K, 3, 1), (K, 1, 3)
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    pixels = ((image[:, None, None] * height + rows) * width + columns) * inside
    # Its gradient takes one map of memory, and index_select's two.
    patches = F.embedding(pixels, x.permute(0, 2, 3, 1).flatten(0, 2))
    return (patches * inside[..., None]).flatten(1)
