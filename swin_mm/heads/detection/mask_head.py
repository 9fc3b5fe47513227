"""The mask head."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from mmcv.cnn import Conv2d, ConvTranspose2d
from mmdet.models.losses import CrossEntropyLoss
from mmdet.models.roi_heads import mask_heads
from mmdet.models.task_modules import SamplingResult
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.utils.checkpoint import checkpoint

from swin_mm.ops import dispatch
from swin_mm.ops.boxes import clip
from swin_mm.ops.conv import accelerate, pointwise_conv
from swin_mm.ops.precision import constant, upcast
from swin_mm.ops.roi_align import crop_masks
from swin_mm.registry import MODELS

_CACHED_ROIS = 8  # whose upsampled features stay in a CPU's cache


@MODELS.register_module()
class FCNMaskHead(mask_heads.FCNMaskHead):
    """mmdet's mask head, which can also compute just the one class that each RoI needs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        accelerate(self.convs)

    def init_weights(self) -> None:
        super().init_weights()
        # mmdet's draw grows as the classes get fewer, and starts a small dataset with huge logits.
        nn.init.normal_(self.conv_logits.weight, std=0.01)

    @property
    def scores_one_class(self) -> bool:
        """Whether the loss reads only the logits of each RoI's own class."""
        return type(self.loss_mask) is CrossEntropyLoss and self.loss_mask.use_mask

    def class_logits(self, x: Tensor, labels: Tensor) -> Tensor:
        """`self(x)[i, labels[i]]` for each RoI i, in float32 at least: (N, h, w)."""
        if self.class_agnostic:
            labels = torch.zeros_like(labels)
        plain = self.upsample_cfg == {"type": "deconv"} and type(self.upsample) is ConvTranspose2d
        if not plain or type(self.conv_logits) is not Conv2d or self.conv_logits.bias is None:
            return upcast(self(x)[torch.arange(x.shape[0], device=x.device), labels])
        for conv in self.convs:
            x = conv(x)
        # The stride equals the kernel, so each pixel makes its own s×s block by one product.
        side, (height, width) = self.scale_factor, x.shape[2:]
        weight = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)  # (s·s·C, C_in)
        bias = self.upsample.bias.repeat(side * side)

        def project(pixels: Tensor, classes: Tensor) -> Tensor:
            hidden = pointwise_conv(pixels, weight, bias, relu=True)  # (N, h, w, s·s·C)
            hidden = hidden.view(-1, height * width * side * side, self.conv_out_channels)
            return hidden @ classes  # (N, h·w·s·s, 1)

        parts = [x.permute(0, 2, 3, 1), self.conv_logits.weight[..., 0].index_select(0, labels)]
        if dispatch.plain_cpu(x):
            # `hidden` is nearly half of the head's activations, and cheap to compute again.
            lean = partial(checkpoint, project, use_reentrant=False) if x.requires_grad else project
            logits = torch.cat(
                list(map(lean, *(part.split(_CACHED_ROIS) for part in parts), strict=True))
            )
        else:
            logits = project(*parts)
        logits = upcast(logits).view(-1, height, width, side, side).transpose(2, 3)
        shift = self.conv_logits.bias.index_select(0, labels)[:, None, None]
        return logits.reshape(-1, height * side, width * side) + shift

    def class_loss(
        self,
        x: Tensor,
        samples: Sequence[SamplingResult],
        objects: Sequence[InstanceData],
        cfg: Mapping[str, Any],
    ) -> dict[str, Tensor]:
        """The stock loss, from the features of the positive RoIs."""
        labels = torch.cat([sample.pos_gt_labels for sample in samples])
        logits = self.class_logits(x, labels)
        if not len(labels):
            return {"loss_mask": logits.sum()}  # zero, with a gradient for every parameter
        targets = self.get_targets(samples, objects, cfg)
        return {"loss_mask": self.loss_mask(logits[:, None], targets, torch.zeros_like(labels))}

    def get_targets(
        self,
        sampling_results: Sequence[SamplingResult],
        batch_gt_instances: Sequence[InstanceData],
        rcnn_train_cfg: Mapping[str, Any],
    ) -> Tensor:
        bitmaps = [objects.masks for objects in batch_gt_instances]
        if not all(type(masks) is BitmapMasks for masks in bitmaps):
            return super().get_targets(sampling_results, batch_gt_instances, rcnn_train_cfg)
        size, parts = _pair(rcnn_train_cfg["mask_size"]), []
        for sample, masks in zip(sampling_results, bitmaps, strict=True):
            pixels, boxes = torch.from_numpy(masks.masks), sample.pos_priors
            boxes = clip(boxes, constant([masks.height, masks.width], boxes))
            parts.append(crop_masks(pixels, boxes, sample.pos_assigned_gt_inds, size))
        targets = torch.cat(parts)
        return (targets if rcnn_train_cfg.get("soft_mask_target") else targets >= 0.5).float()
