"""Mask2Former for label maps."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models import decode_heads
from mmseg.utils import SampleList
from torch import Tensor

from swin_mm.heads.mask2former.decoders import decode_queries, is_usual, mask_logits
from swin_mm.heads.mask2former.losses import losses
from swin_mm.ops import dispatch
from swin_mm.ops.conv import accelerate
from swin_mm.ops.cpu.matmul import linear
from swin_mm.registry import MODELS

_STRIDE, _STRIP = 4, 8  # pixels a cell; rows of cells at a time on a CPU


@MODELS.register_module()
class Mask2FormerHead(decode_heads.Mask2FormerHead):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_fast = is_usual(accelerate(self))

    def loss(self, x: Sequence[Tensor], batch_data_samples: SampleList, train_cfg: Any) -> dict:
        if not self.is_fast:
            return super().loss(x, batch_data_samples, train_cfg)
        return losses(self, x, self._seg_data_to_instance_data(batch_data_samples)[0])

    def logits(self, x: Sequence[Tensor]) -> Tensor:
        """(N, classes, H, W): the sum of the masks' probabilities, weighted by their classes'."""
        pixels, outputs = decode_queries(self, x)
        scores, filters = outputs[-1]
        classes = scores.softmax(dim=2)[..., :-1].mT  # (N, classes, queries)
        masks = mask_logits(filters, pixels.permute(0, 2, 3, 1).flatten(1, 2))
        masks = masks.unflatten(2, pixels.shape[2:]).contiguous(memory_format=torch.channels_last)

        def mix(cells: Tensor, rows: slice) -> Tensor:
            large = F.interpolate(cells, scale_factor=_STRIDE, mode="bilinear")
            return linear(large.permute(0, 2, 3, 1)[:, rows].sigmoid(), classes).float()

        if not dispatch.plain_cpu(masks):
            return mix(masks, slice(None)).permute(0, 3, 1, 2)
        out = masks.new_empty(len(masks), *(_STRIDE * n for n in masks.shape[2:]), len(classes[0]))
        for i, strip in enumerate(out.split(_STRIDE * _STRIP, dim=1)):
            before = min(i, 1)  # a strip's edge pixels mix in the next cell
            rows = slice(_STRIDE * before, _STRIDE * before + strip.shape[1])
            strip.copy_(mix(masks[:, :, i * _STRIP - before : (i + 1) * _STRIP + 1], rows))
        return out.permute(0, 3, 1, 2)
