"""Fused window attention as torch operators, which compilers and `torch.export` see whole."""

from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.ops.windows import Layout

MAX_DEPTH = 128  # channels a head
MAX_WINDOW = 16
_DTYPES = torch.float32, torch.bfloat16, torch.float16


def triton_attention(
    qkv: Tensor, pad: Tensor, bias: Tensor, layout: Layout, scale: float
) -> Tensor:
    """`window_attention` in one kernel: products in `qkv`'s dtype, all else in float32."""
    depth, slots = qkv.shape[1] // (3 * bias.shape[0]), bias.shape[1]
    if qkv.dtype not in _DTYPES:
        raise _refusal(f"computes in float32, bfloat16 or float16, not {qkv.dtype}")
    if depth > MAX_DEPTH:
        raise _refusal(f"takes at most {MAX_DEPTH} channels a head, not {depth}")
    if slots > MAX_WINDOW**2:
        raise _refusal(f"takes a window_size of at most {MAX_WINDOW}, not {round(slots**0.5)}")
    pad, bias = pad.to(qkv.dtype), bias.float()
    return attention(qkv, pad, bias, layout.index, layout.groups, scale, layout.penalty)[0]


def _refusal(cause: str) -> UserError:
    return UserError(f"attention='triton' {cause}; attention='auto' works everywhere")


@cache
def _kernels(device: torch.device) -> ModuleType:
    if find_spec("triton") is None:
        raise _refusal("needs Triton, which is not installed (`pip install triton`)")
    from swin_mm.ops import triton_kernels

    if triton_kernels.INTERPRETED:
        return triton_kernels
    if device.type != "cuda":
        raise _refusal(
            f"needs a CUDA device, not '{device}' (or, to debug, Python started with "
            "TRITON_INTERPRET=1)"
        )
    if torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise _refusal(f"needs compute capability 8.0 or later, which the {name} lacks")
    return triton_kernels


def _empty_results(
    qkv: Tensor, pad: Tensor, bias: Tensor, index: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3)
    return out, bias.new_empty(index.shape[0], *bias.shape[:2])


@torch.library.custom_op("swin_mm::window_attention", mutates_args=())
def attention(
    qkv: Tensor,
    pad: Tensor,
    bias: Tensor,
    index: Tensor,
    groups: Tensor | None,
    scale: float,
    penalty: float,
) -> tuple[Tensor, Tensor]:
    """The attended tokens, and each softmax's log denominator (windows, heads, slots)."""
    results = _empty_results(qkv, pad, bias, index)
    _kernels(qkv.device).forward((qkv, pad, bias, index, groups, scale, penalty), *results)
    return results


@torch.library.custom_op("swin_mm::window_attention_backward", mutates_args=())
def attention_backward(
    grad: Tensor,
    qkv: Tensor,
    pad: Tensor,
    bias: Tensor,
    index: Tensor,
    groups: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    penalty: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `qkv`, `pad` and `bias`."""
    inputs = qkv, pad, bias, index, groups, scale, penalty
    return _kernels(qkv.device).backward(inputs, out, log_sums, grad)


def _empty_gradients(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:3])


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.penalty = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = attention_backward(grad, *ctx.saved_tensors, ctx.scale, ctx.penalty)
    return *gradients, None, None, None, None


attention.register_fake(_empty_results)
attention.register_autograd(_differentiate, setup_context=_save)
attention_backward.register_fake(_empty_gradients)
