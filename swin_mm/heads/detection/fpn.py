"""The feature pyramid."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from mmdet.models import necks
from torch import Tensor

from swin_mm.ops import dispatch
from swin_mm.ops.conv import accelerate
from swin_mm.registry import MODELS


@MODELS.register_module()
class FPN(necks.FPN):
    """mmdet's FPN, channels-last, adding each coarser level without upsampling it first."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        accelerate(self)

    def _broadcasts(self, maps: Sequence[Tensor]) -> bool:
        """Whether upsampling just repeats each pixel twice along both axes."""
        return (
            not (dispatch.exporting() or self.add_extra_convs)
            and self.upsample_cfg == {"mode": "nearest"}
            and all(a.shape[2:] == (2 * b.shape[2], 2 * b.shape[3]) for a, b in pairwise(maps))
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        maps = inputs[self.start_level : self.backbone_end_level]
        if len(inputs) != self.num_ins or not self._broadcasts(maps):
            return super().forward(inputs)
        outs: list[Tensor] = []
        above = None
        for level in reversed(range(len(maps))):
            x = self.lateral_convs[level](maps[level])
            above = x if above is None else _add_doubled(x, above)
            outs.insert(0, self.fpn_convs[level](above))
        while len(outs) < self.num_outs:
            outs.append(F.max_pool2d(outs[-1], 1, stride=2))
        return tuple(outs)


def _add_doubled(fine: Tensor, coarse: Tensor) -> Tensor:
    """`fine` plus `coarse` at twice its size. Where no gradient needs it, `fine` is overwritten."""
    batch, channels, height, width = coarse.shape
    blocks = fine.permute(0, 2, 3, 1).reshape(batch, height, 2, width, 2, channels)
    spread = coarse.permute(0, 2, 3, 1)[:, :, None, :, None]  # (N, h, 1, w, 1, C)
    total = blocks + spread if fine.requires_grad else blocks.add_(spread)
    return total.reshape(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
