"""Fused window attention as torch operators, which compilers and `torch.export` see whole."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.ops import dispatch
from swin_mm.ops.windows import Layout

MAX_DEPTH = 128  # channels a head
MAX_WINDOW = 16


def excess(qkv: Tensor, bias: Tensor) -> str | None:
    """Which of the kernel's limits these operands exceed, if any."""
    depth, slots = qkv.shape[1] // (3 * bias.shape[0]), bias.shape[1]
    if qkv.dtype not in dispatch.TRITON_DTYPES:
        return f"computes in float32, bfloat16 or float16, not {qkv.dtype}"
    if depth > MAX_DEPTH:
        return f"takes at most {MAX_DEPTH} channels a head, not {depth}"
    if slots > MAX_WINDOW**2:
        return f"takes a window_size of at most {MAX_WINDOW}, not {round(slots**0.5)}"
    return None


def triton_attention(
    qkv: Tensor, pad: Tensor, bias: Tensor, layout: Layout, scale: float
) -> Tensor:
    """`window_attention` in one kernel: products in `qkv`'s dtype, all else in float32."""
    if cause := excess(qkv, bias):
        raise _refusal(cause)
    run = attention if dispatch.exporting() else _Attention.apply
    return run(qkv, pad, bias.float(), layout.index, layout.groups, scale, layout.penalty)[0]


def _refusal(cause: str) -> UserError:
    return UserError(f"attention='triton' {cause}; attention='auto' works everywhere")


def _kernels(device: torch.device) -> ModuleType:
    if obstacle := dispatch.triton_obstacle(device):
        raise _refusal(f"needs {obstacle}")
    import swin_mm.ops.triton.attention as kernels

    return kernels


def _empty_results(
    qkv: Tensor, pad: Tensor, bias: Tensor, index: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3)
    return out, bias.new_empty(index.shape[0], *bias.shape[:2])


def _forward(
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


def _backward(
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
    ctx.set_materialize_grads(False)


def _differentiate(backward: Any, ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *backward(grad, *ctx.saved_tensors, ctx.scale, ctx.penalty), None, None, None, None


class _Attention(torch.autograd.Function):
    """The operators without their dispatch, which takes longer than a small kernel."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _save(ctx, inputs, results := _forward(*inputs))
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return _differentiate(_backward, ctx, grad, _)


attention = torch.library.custom_op("swin_mm::window_attention", _forward, mutates_args=())
attention_backward = torch.library.custom_op(
    "swin_mm::window_attention_backward", _backward, mutates_args=()
)
attention.register_fake(_empty_results)
attention.register_autograd(partial(_differentiate, attention_backward), setup_context=_save)
attention_backward.register_fake(_empty_gradients)
