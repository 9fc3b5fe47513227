"""The feature pyramid."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmdet.models import necks
from torch import Tensor

from swin_mm.ops import dispatch
from swin_mm.ops.conv import accelerate
from swin_mm.registry import MODELS


@MODELS.register_module()
class FPN(necks.FPN):
    """mmdet's FPN, channels-last, with fewer full-size temporaries."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        accelerate(self)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        plain = self.upsample_cfg == {"mode": "nearest"} and not self.add_extra_convs
        if not plain or len(inputs) != self.num_ins:
            return super().forward(inputs)
        maps = inputs[self.start_level : self.backbone_end_level]
        outs: list[Tensor] = []
        above = None
        for level in reversed(range(len(maps))):
            x = self.lateral_convs[level](maps[level])
            above = x if above is None else _add_upsampled(x, above)
            outs.insert(0, self.fpn_convs[level](above))
        while len(outs) < self.num_outs:
            outs.append(F.max_pool2d(outs[-1], 1, stride=2))
        return tuple(outs)


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    """`fine` plus `coarse` at its size. Where no gradient needs it, `fine` is overwritten."""
    height, width = coarse.shape[2:]
    if fine.requires_grad or dispatch.exporting() or fine.shape[2:] != (2 * height, 2 * width):
        return F.interpolate(coarse, fine.shape[2:]).add_(fine)
    blocks = fine.unflatten(3, (width, 2)).unflatten(2, (height, 2))  # (N, C, h, 2, w, 2)
    blocks += coarse[:, :, :, None, :, None]
    return fine
