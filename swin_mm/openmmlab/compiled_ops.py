"""Supplies `mmcv._ext`, which mmcv-lite lacks and all of mmdet imports, from torchvision."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import wrapt

from swin_mm.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_AVERAGE = 1  # mmcv's code for `pool_mode='avg'`


def _refuse(name: str) -> NoReturn:
    raise UserError(
        f"mmcv's compiled op '{name}' is not available: swin_mm supplies only NMS and average "
        "RoIAlign. Take the op out of the config, or replace mmcv-lite with an mmcv 2.1.0 "
        "built for your torch."
    )


def _stand_in(name: str) -> Callable[..., NoReturn]:
    """Any other op imports, since mmcv asks for all of them, and fails when called."""
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *args, **kwargs: _refuse(name)


def _vision_ops() -> Any:
    import torch
    import torchvision.extension  # noqa: F401  (registers the ops)

    return torch.ops.torchvision


def upcast(value: Any) -> Any:
    """A half-precision tensor as float32; anything else as it is."""
    from swin_mm.ops import precision  # loads torch

    return precision.upcast(value) if hasattr(value, "is_floating_point") else value


def nms(boxes: Tensor, scores: Tensor, *, iou_threshold: float, offset: int) -> Tensor:
    boxes = upcast(boxes)
    if offset:  # a side measures x2 - x1 + offset
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return _vision_ops().nms(boxes, scores.to(boxes.dtype), iou_threshold)


def roi_align_forward(
    features: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **options: Any
) -> None:
    if options["pool_mode"] != _AVERAGE:
        _refuse("roi_align with pool_mode='max'")
    features = upcast(features)
    pooled = _vision_ops().roi_align(
        features,
        rois.to(features.dtype),
        options["spatial_scale"],
        *output.shape[2:],
        options["sampling_ratio"],
        options["aligned"],
    )
    output.copy_(pooled)


def roi_align_backward(grad_output: Tensor, rois: Tensor, *buffers: Tensor, **options: Any) -> None:
    grad_output, grad_input = upcast(grad_output), buffers[-1]
    gradient = _vision_ops()._roi_align_backward(
        grad_output,
        rois.to(grad_output.dtype),
        options["spatial_scale"],
        *grad_output.shape[2:],
        *grad_input.shape,
        options["sampling_ratio"],
        options["aligned"],
    )
    grad_input.copy_(gradient)


@wrapt.when_imported("mmcv")
def _supply(mmcv: ModuleType) -> None:
    name = "mmcv._ext"
    if name in sys.modules or PathFinder.find_spec(name, mmcv.__path__):
        return  # never shadow a real build
    # mmengine's `mmcv_full_available` raises on a module without a spec.
    ext = module_from_spec(ModuleSpec(name, None))
    vars(ext).update(
        nms=nms,
        roi_align_forward=roi_align_forward,
        roi_align_backward=roi_align_backward,
        __getattr__=_stand_in,
    )
    sys.modules[name] = vars(mmcv)["_ext"] = ext
