"""mmseg's UPerHead and FCNHead: the same parameters and results, less work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from mmseg.models import decode_heads
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses import CrossEntropyLoss
from mmseg.utils import SampleList
from torch import Tensor, nn

from swin_mm.errors import UserError
from swin_mm.ops import dispatch
from swin_mm.ops.conv import FusedBlock, accelerate, conv3x3
from swin_mm.ops.cpu.matmul import linear
from swin_mm.ops.pixels import resize_cross_entropy
from swin_mm.ops.precision import constant, upcast
from swin_mm.ops.resample import adaptive_average, add_upsampled_conv, upsample
from swin_mm.registry import MODELS

_EPS = torch.finfo(torch.float32).eps  # mmseg adds it to the denominators


def _divisible(block: nn.Module) -> bool:
    """Whether we may compute the block's convolution ourselves and leave it the rest."""
    return isinstance(block, FusedBlock) and not block.observed


def _recomputing(layer: Callable[[Tensor], Tensor], make_input: Callable[[], Tensor]) -> Tensor:
    """`layer(make_input())`, making the input again in the backward pass instead of keeping it."""
    x = make_input()
    if not (x.requires_grad and dispatch.plain_cpu(x)):
        return layer(x)

    def identify(tensor: Tensor) -> tuple:
        return tensor.data_ptr(), tensor.numel(), tensor._version  # in-place ReLU makes it another

    address, autocast = identify(x), torch.is_autocast_enabled("cpu")

    def pack(saved: Tensor) -> Any:
        return (saved.shape, saved.stride()) if identify(saved) == address else saved.detach()

    @torch.autocast("cpu", enabled=autocast)
    def unpack(saved: Any) -> Tensor:
        return make_input().as_strided(*saved) if isinstance(saved, tuple) else saved

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return layer(x)


class FastHead(BaseDecodeHead):
    """Fused convolutions, and a loss that never holds full-size logits."""

    is_fast = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        accelerate(self)

    def logits(self, inputs: Sequence[Tensor]) -> Tensor:
        return self(inputs)

    def cls_seg(self, feat: Tensor) -> Tensor:
        if self.dropout is None or not self.dropout.training or not dispatch.plain_cpu(feat):
            return super().cls_seg(feat)
        # Dropout removes whole channels, so it is applied to each image's copy of the weights.
        layer = self.conv_seg
        kept = self.dropout(layer.weight.new_ones(*feat.shape[:2], 1, 1))
        weights = kept.flatten(1)[:, None] * layer.weight.flatten(1)  # (N, classes, C)
        return linear(feat.permute(0, 2, 3, 1), weights, layer.bias).permute(0, 3, 1, 2)

    def loss_by_feat(self, seg_logits: Tensor, batch_data_samples: SampleList) -> dict:
        seg_logits, criterion = upcast(seg_logits), self.loss_decode
        plain = type(criterion) is CrossEntropyLoss and criterion.reduction == "mean"
        if not plain or criterion.use_sigmoid or criterion.use_mask or self.sampler is not None:
            with torch.autocast(seg_logits.device.type, enabled=False):
                return super().loss_by_feat(seg_logits, batch_data_samples)
        labels = self._stack_batch_gt(batch_data_samples).squeeze(1)
        counted = labels != self.ignore_index
        labels, weights = labels * counted, counted.to(seg_logits)
        pixels = counted.sum().to(seg_logits)
        divisor = pixels if criterion.avg_non_ignore else labels.numel()
        if criterion.class_weight is not None:
            if len(criterion.class_weight) != self.num_classes:
                given = len(criterion.class_weight)
                raise UserError(
                    f"class_weight has {given} values for {self.num_classes} classes: "
                    "give one for each class."
                )
            weights = weights * constant(criterion.class_weight, seg_logits)[labels]
            divisor = weights.sum()
        total, predicted = resize_cross_entropy(seg_logits, labels, weights, self.align_corners)
        correct = ((predicted == labels) & counted).sum()
        return {
            criterion.loss_name: criterion.loss_weight * total / (divisor + _EPS),
            "acc_seg": (100 * (correct + _EPS) / (pixels + _EPS)).float().view(1),
        }


@MODELS.register_module()
class FCNHead(FastHead, decode_heads.FCNHead):
    """mmseg's FCNHead."""


@MODELS.register_module()
class UPerHead(FastHead, decode_heads.UPerHead):
    """mmseg's UPerHead, which convolves its coarse levels before upsampling them."""

    def _merge(self, block: Any, levels: list[Tensor]) -> Tensor:
        """`block` applied to all levels, upsampled to the first one's size and concatenated."""
        finest, size = levels[0], levels[0].shape[2:]
        coarse = levels[1:]
        early = [dispatch.convolves_first(x, size, self.channels) for x in coarse]
        if not any(early) or not _divisible(block):
            coarse = [upsample(x, size, self.align_corners) for x in coarse]
            return block(torch.cat([finest, *coarse], dim=1))
        first, *weights = block.conv.weight.split([x.shape[1] for x in levels], dim=1)
        out = conv3x3(finest, first, block.conv.bias)
        for x, weight, convolve_first in zip(coarse, weights, early, strict=True):
            if convolve_first:
                out = add_upsampled_conv(out, x, weight, self.align_corners)
            else:
                upsampled = partial(upsample, x, size, self.align_corners)
                out += _recomputing(partial(conv3x3, weight=weight), upsampled)
        return block.finish(out)

    def psp_forward(self, inputs: Sequence[Tensor]) -> Tensor:
        x = inputs[-1]
        pooled = [block(adaptive_average(x, pool.output_size)) for pool, block in self.psp_modules]
        return self._merge(self.bottleneck, [x, *pooled])

    def _forward_feature(self, inputs: Sequence[Tensor]) -> Tensor:
        inputs = self._transform_inputs(inputs)
        top_down = self.psp_forward(inputs)
        levels = [top_down]
        for i in reversed(range(len(self.lateral_convs))):
            block = self.lateral_convs[i]
            if self.training and _divisible(block):
                lateral = _recomputing(block.finish, partial(block.conv, inputs[i]))
            else:
                lateral = block(inputs[i])
            summed = partial(upsample, top_down, lateral.shape[2:], self.align_corners, lateral)
            if i:
                top_down = summed()
                levels.insert(0, self.fpn_convs[i](top_down))
            else:  # no other level needs the finest sum, and it is the largest
                levels.insert(0, _recomputing(self.fpn_convs[i], summed))
            del lateral, summed
        return self._merge(self.fpn_bottleneck, levels)
