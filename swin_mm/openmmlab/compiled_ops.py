"""Supplies `mmcv._ext`, which mmcv-lite lacks and all of mmdet imports, from torch and torchvision.

The functions have the compiled ops' signatures, and so write into the buffers that they are given.
"""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import wrapt
from mmengine.registry import Registry

from swin_mm.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_AVERAGE = 1  # mmcv's code for `pool_mode='avg'`
# The modules of `mmcv.ops` whose layers call only what is here.
_SUPPLIED = "roi_align", "deform_conv", "modulated_deform_conv", "multi_scale_deform_attn"


def _refuse(name: str) -> NoReturn:
    raise UserError(
        f"mmcv's compiled op '{name}' is not available: swin_mm supplies NMS, soft-NMS, "
        "average RoIAlign, sigmoid focal loss, and deformable attention and convolutions. Take the "
        "op out of the config, or replace mmcv-lite with an mmcv 2.1.0 built for your torch."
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
    boxes = _widened(boxes, offset)
    return _vision_ops().nms(boxes, scores.to(boxes.dtype), iou_threshold)


def _widened(boxes: Tensor, offset: int) -> Tensor:
    """A side measures x2 - x1 + offset."""
    boxes = upcast(boxes)
    return boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes


def softnms(boxes: Tensor, scores: Tensor, found: Tensor, **options: Any) -> Tensor:
    from swin_mm.ops.boxes import soft_nms

    def decay(iou: Tensor) -> Tensor:  # the methods are naive, linear and Gaussian
        if options["method"] == 2:
            return (-iou.square() / options["sigma"]).exp()
        return ((1 - iou) * options["method"]).where(iou >= options["iou_threshold"], 1)

    widened = _widened(boxes, options["offset"])
    kept, final = soft_nms(widened, upcast(scores), decay, options["min_score"])
    found[: len(kept), :4], found[: len(kept), 4] = boxes[kept], final
    return kept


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


def _fill_gradients(
    function: Callable, inputs: Sequence[Tensor], upstream: Tensor | None, *buffers: Tensor | None
) -> None:
    """Write the gradient of each of `function`'s inputs into its buffer, if it has one."""
    import torch

    leaves = [upcast(x).detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        out = function(*leaves)
    wanted = [(x, own) for x, own in zip(leaves, buffers, strict=True) if own is not None]
    upstream = torch.ones_like(out) if upstream is None else upstream.to(out.dtype)
    gradients = torch.autograd.grad(out, [x for x, _ in wanted], upstream)
    for (_, buffer), gradient in zip(wanted, gradients, strict=True):
        buffer.copy_(gradient)


def _focal(logits: Tensor, labels: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """A label past the last class is background. `weights`, if any, are by label."""
    import torch
    from torchvision.ops import sigmoid_focal_loss

    logits, classes = upcast(logits), torch.arange(logits.shape[1], device=labels.device)
    losses = sigmoid_focal_loss(logits, (labels[:, None] == classes).to(logits.dtype), **options)
    return losses * weights[labels, None] if weights.numel() else losses


def sigmoid_focal_loss_forward(*tensors: Tensor, **options: Any) -> None:
    tensors[3].copy_(_focal(*tensors[:3], **options))


def sigmoid_focal_loss_backward(logits: Tensor, *tensors: Tensor, **options: Any) -> None:
    _fill_gradients(lambda x: _focal(x, *tensors[:2], **options), [logits], None, tensors[2])


def ms_deform_attn_forward(
    values: Tensor, sizes: Tensor, _: Tensor, places: Tensor, weights: Tensor, **options: Any
) -> Tensor:
    from swin_mm.ops.deformable import deformable_attention

    return deformable_attention(values, sizes.tolist(), places, weights)


def ms_deform_attn_backward(
    values: Tensor, sizes: Tensor, *tensors: Tensor, **options: Any
) -> None:
    def attend(values: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        return ms_deform_attn_forward(values, sizes, tensors[0], places, weights)

    _fill_gradients(attend, (values, *tensors[1:3]), *tensors[3:])


def _deform(
    options: dict[str, Any], x: Tensor, offsets: Tensor, weight: Tensor, *modulation: Tensor
) -> Tensor:
    """`modulation` is a mask, and perhaps a bias. The two ops spell their options differently."""
    from torchvision.ops import deform_conv2d

    spellings = ("d{}", "pad{}", "dilation{}"), ("stride_{}", "pad_{}", "dilation_{}")
    axes = "hw" if modulation else "HW"
    geometry: Any = [[options[key.format(a)] for a in axes] for key in spellings[bool(modulation)]]
    sides = zip(x.shape[2:], weight.shape[2:], *geometry, strict=True)
    size = [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in sides]

    def as_read(maps: Tensor) -> Tensor:
        """DyHead passes maps of a finer level. mmcv reads their memory at the output's size."""
        channels = maps.shape[1]
        return maps.flatten(1)[:, : channels * size[0] * size[1]].unflatten(1, (channels, *size))

    x, offsets, weight, mask, bias = map(upcast, (x, offsets, weight, *modulation, None, None)[:5])
    mask = None if mask is None else as_read(mask)
    return deform_conv2d(x, as_read(offsets), weight, bias, *geometry, mask=mask)


def deform_conv_forward(x: Tensor, weight: Tensor, *tensors: Tensor, **options: Any) -> None:
    tensors[1].copy_(_deform(options, x, tensors[0], weight))


def deform_conv_backward_input(
    x: Tensor, offsets: Tensor, *tensors: Tensor, **options: Any
) -> None:
    upstream, of_x, of_offsets, weight, _ = tensors
    inputs = x, offsets, weight
    _fill_gradients(partial(_deform, options), inputs, upstream, of_x, of_offsets, None)


def deform_conv_backward_parameters(*tensors: Tensor, **options: Any) -> None:
    x, offsets, upstream, of_weight, *_ = tensors  # it is linear in the weight, which is not given
    inputs = x, offsets, of_weight.clone()
    _fill_gradients(partial(_deform, options), inputs, upstream, None, None, of_weight)


def modulated_deform_conv_forward(*tensors: Tensor, **options: Any) -> None:
    x, weight, bias, _, offsets, mask, out, _ = tensors
    out.copy_(_deform(options, x, offsets, weight, mask, *[bias] * options["with_bias"]))


def modulated_deform_conv_backward(*tensors: Tensor, **options: Any) -> None:
    x, weight, bias, _, offsets, mask, _, of_x, of_weight, of_bias, *rest = tensors
    of_offsets, of_mask, upstream = rest
    count = 4 + options["with_bias"]
    inputs, buffers = (
        (x, offsets, weight, mask, bias),
        (of_x, of_offsets, of_weight, of_mask, of_bias),
    )
    _fill_gradients(partial(_deform, options), inputs[:count], upstream, *buffers[:count])


def _refuse_missing_ops(build: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
    """Name a layer that would fail when its model is built, not in the middle of a run."""
    built = build(*args, **kwargs)
    for layer in built.modules() if hasattr(built, "train_step") else ():
        if getattr(layer, "pool_mode", None) == "max" and type(layer).__name__ == "RoIAlign":
            _refuse("roi_align with pool_mode='max'")
        for kind in type(layer).__mro__:
            package, _, name = kind.__module__.rpartition(".")
            is_compiled = package == "mmcv.ops" and hasattr(
                sys.modules[kind.__module__], "ext_module"
            )
            if is_compiled and name not in _SUPPLIED and kind.__name__ != "SigmoidFocalLoss":
                _refuse(kind.__name__)
    return built


@wrapt.when_imported("mmcv")
def _supply(mmcv: ModuleType) -> None:
    name = "mmcv._ext"
    if name in sys.modules or PathFinder.find_spec(name, mmcv.__path__):
        return  # never shadow a real build
    # mmengine's `mmcv_full_available` raises on a module without a spec.
    ext = module_from_spec(ModuleSpec(name, None))
    ops = {
        key: op for key, op in globals().items() if key[0] != "_" and re.search("nms$|ward", key)
    }
    vars(ext).update(ops, __getattr__=_stand_in)
    sys.modules[name] = vars(mmcv)["_ext"] = ext
    wrapt.wrap_function_wrapper(Registry, "build", _refuse_missing_ops)
