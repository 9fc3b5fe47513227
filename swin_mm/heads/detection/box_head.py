"""Speeding up mmdet's box heads, which keep their types."""

from typing import Any

from mmdet.models.roi_heads import bbox_heads
from torch import Tensor, nn

from swin_mm.ops import dispatch
from swin_mm.ops.conv import accelerate
from swin_mm.ops.cpu.matmul import Linear, transposed

PLAIN_BOX_HEADS = (
    bbox_heads.ConvFCBBoxHead,
    bbox_heads.Shared2FCBBoxHead,
    bbox_heads.Shared4Conv1FCBBoxHead,
)


def accelerate_box_head(head: Any) -> None:
    """Give it our convolutions and linear layers, in place."""
    for layer in accelerate(head).modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
    if type(head) in PLAIN_BOX_HEADS and head.shared_fcs:
        if head.shared_convs:
            head.shared_convs[-1].register_forward_hook(_after_convolutions)
        else:
            head.register_forward_pre_hook(_before_head)


def _channels_first(x: Tensor) -> Tensor:
    """Our RoIs are channels-last, and the head's own `flatten` would be slow to reorder them."""
    return transposed(x.flatten(2).mT).view(x.shape) if dispatch.own_matmul(x) else x


def _before_head(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(map(_channels_first, inputs))


def _after_convolutions(_: nn.Module, inputs: Any, out: Tensor) -> Tensor:
    return _channels_first(out)
