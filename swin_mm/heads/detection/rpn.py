"""The region proposal network."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.models import dense_heads
from mmdet.models.task_modules import AnchorGenerator, MaxIoUAssigner, RandomSampler
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.heads.detection.assigner import AnchorAssigner
from swin_mm.heads.detection.boxes import can_decode, decode, suppress
from swin_mm.ops import dispatch
from swin_mm.ops.conv import accelerate, conv3x3
from swin_mm.ops.matmul import linear
from swin_mm.ops.precision import widened
from swin_mm.registry import MODELS


def _sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime's own is exact only to about 1e-7, which reorders a trained RPN's low scores."""
    return 1 / (1 + torch.exp(-x)) if torch.compiler.is_exporting() else x.sigmoid()


def _highest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` of a descending sort, if positive, with ties as a whole sort has them."""
    if dispatch.plain_cpu(scores) and 0 < count < len(scores):
        values = scores.detach().numpy()
        rivals = torch.from_numpy(np.flatnonzero(~(values < np.partition(values, -count)[-count])))
        scores, order = scores[rivals].sort(descending=True, stable=True)
        return scores[:count], rivals[order[:count]]
    scores, order = scores.sort(descending=True)
    return (scores[:count], order[:count]) if count > 0 else (scores, order)


@MODELS.register_module()
class RPNHead(dense_heads.RPNHead):
    """mmdet's RPN. Its loss reads a few hundred anchors, so only those get a backward pass."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        accelerate(self)
        if self.train_cfg and type(self.assigner) is MaxIoUAssigner:
            self.assigner.__class__ = AnchorAssigner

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
        out = widened(linear(hidden, weight.flatten(1), bias)).permute(0, 3, 1, 2)
        return out[:, : cls.out_channels], out[:, cls.out_channels :]

    def propose(
        self,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        image_size: Tensor,
        cfg: Mapping[str, Any],
    ) -> tuple[Tensor, Tensor]:
        """One image's proposals and their scores, from the (1, ·, H, W) outputs of each level."""
        sizes = [level.shape[2:] for level in logits]
        anchors = self.prior_generator.grid_priors(sizes, logits[0].dtype, logits[0].device)
        candidates = []
        for level, (logit, delta) in enumerate(zip(logits, deltas, strict=True)):
            logit = logit.permute(0, 2, 3, 1).reshape(-1, self.cls_out_channels)
            score = (_sigmoid(logit) if self.use_sigmoid_cls else logit.softmax(dim=1))[:, 0]
            score, best = _highest(score, cfg.get("nms_pre", -1))
            delta = delta.permute(0, 2, 3, 1).reshape(-1, 4)[best]
            candidates.append((anchors[level][best], delta, score, torch.full_like(best, level)))
        priors, offsets, scores, levels = map(torch.cat, zip(*candidates, strict=True))
        boxes = decode(self.bbox_coder, priors, offsets, image_size)
        if (least := cfg.get("min_bbox_size", -1)) >= 0:
            sides = boxes[:, 2:] - boxes[:, :2]
            large = ((sides[:, 0] > least) & (sides[:, 1] > least)).nonzero()[:, 0]
            boxes, scores, levels = boxes[large], scores[large], levels[large]
        keep, scores = suppress(boxes, scores, levels, cfg["nms"], cfg["max_per_img"])
        return boxes[keep], scores

    def loss_and_predict(
        self,
        x: Sequence[Tensor],
        batch_data_samples: SampleList,
        proposal_cfg: Mapping[str, Any] | None = None,
    ) -> tuple[dict[str, list[Tensor]], list[InstanceData]]:
        if not (self.can_propose and self.num_convs == 1 and type(self.sampler) is RandomSampler):
            return super().loss_and_predict(x, batch_data_samples, proposal_cfg)
        proposals = []
        with torch.no_grad():
            for i, sample in enumerate(batch_data_samples):
                logits, deltas = self([level[i : i + 1] for level in x])
                size = logits[0].new_tensor(sample.img_shape[:2])
                boxes, scores = self.propose(logits, deltas, size, proposal_cfg or self.test_cfg)
                labels = torch.zeros_like(scores, dtype=torch.long)
                proposals.append(InstanceData(bboxes=boxes, scores=scores, labels=labels))
        return self._sampled_losses(x, batch_data_samples), proposals

    def _sampled_losses(self, x: Sequence[Tensor], samples: SampleList) -> dict[str, list[Tensor]]:
        """The stock losses of each level, over the anchors whose weight is not zero."""
        objects, ignored, metas = unpack_gt_instances(samples)
        anchors, valid = self.get_anchors([level.shape[2:] for level in x], metas, x[0].device)
        *targets, count = self.get_targets(anchors, valid, objects, metas, ignored)
        losses = []
        for features, priors, *level_targets in zip(x, anchors[0], *targets, strict=True):
            image, anchor = level_targets[1].nonzero(as_tuple=True)
            outputs = self._outputs_at(features, image, anchor)
            chosen = [target[image, anchor] for target in level_targets]
            losses.append(self.loss_by_feat_single(*outputs, priors[anchor], *chosen, count))
        cls, bbox = map(list, zip(*losses, strict=True))
        return {"loss_rpn_cls": cls, "loss_rpn_bbox": bbox}

    def _outputs_at(self, x: Tensor, image: Tensor, anchor: Tensor) -> list[Tensor]:
        """The logits and deltas of K anchors, each (K, ·, 1, 1), from their 3×3 patches alone."""
        (height, width), shapes = x.shape[2:], self.num_base_priors
        place, steps = (anchor // shapes)[:, None, None], torch.arange(-1, 2, device=x.device)
        rows, columns = (
            place // width + steps[:, None],
            place % width + steps,
        )  # (K, 3, 1), (K, 1, 3)
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        pixels = ((image[:, None, None] * height + rows) * width + columns) * inside
        # Its gradient takes one map of memory, and index_select's two.
        patches = F.embedding(pixels, x.permute(0, 2, 3, 1).flatten(0, 2))
        patches = (patches * inside[..., None]).permute(0, 3, 1, 2)
        hidden = linear(patches.flatten(1), self.rpn_conv.weight.flatten(1), self.rpn_conv.bias)
        own = torch.arange(len(anchor), device=x.device), anchor % shapes
        outputs = self._outputs(hidden.relu()[:, None, None])
        return [out.unflatten(1, (shapes, -1))[own] for out in outputs]
