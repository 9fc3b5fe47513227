"""Window attention for both backbones: gather through a layout, attend, scatter."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from swin_mm.ops import dispatch
from swin_mm.ops.windows import Layout

Backend = Literal["auto", "torch", "triton"]
# Not cuDNN's, which plans anew for each number of windows.
_SDPA = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def window_attention(
    qkv: Tensor,
    pad: Tensor | None,
    bias: Tensor,
    layout: Layout,
    scale: float,
    backend: Backend = "auto",
) -> Tensor:
    """Attend within each window and return (tokens, channels) in token order.

    Args:
        qkv: (tokens, 3 * channels): queries, keys, values; heads are contiguous in each.
        pad: (3 * channels,), what a pad slot holds; None for zeros.
        bias: (heads, slots, slots), added to the scaled scores.
    """
    pad = qkv.new_zeros(qkv.shape[1]) if pad is None else pad.to(qkv.dtype)
    forced = backend == "triton" and not torch.onnx.is_in_onnx_export()
    if forced or (backend == "auto" and dispatch.uses_triton(qkv)):
        from swin_mm.ops.triton_attention import excess, triton_attention

        if forced or not excess(qkv, bias):
            return triton_attention(qkv, pad, bias, layout, scale)
    if torch.compiler.is_exporting():
        return _attend(qkv, pad, bias, layout, scale)
    return _Attention.apply(qkv, pad, bias, layout, scale)


def _strips(qkv: Tensor, bias: Tensor, layout: Layout) -> Iterator[tuple[Tensor, Tensor]]:
    """The index (windows, slots) and the additive mask of a cache-sized run of windows."""
    step = dispatch.strip_rows(qkv, qkv.shape[1] * bias.shape[1])
    parts = [slice(None)]
    if step is not None:
        parts = [slice(start, start + step) for start in range(0, len(layout.index), step)]
    for part in parts:
        mask = bias[None]  # (windows or 1, heads, slots, slots)
        if layout.groups is not None:
            groups = layout.groups[part, None]
            apart = groups[..., None] != groups[..., None, :]
            mask = mask + torch.where(apart, layout.penalty, 0.0).to(bias.dtype)
        yield layout.index[part], mask


def _gather(tokens: Tensor, pad: Tensor, index: Tensor, padded: bool) -> Tensor:
    """(windows * slots, width): the token in each slot."""
    index, count = index.flatten(), tokens.shape[0]
    if not padded:
        return tokens.index_select(0, index)
    if not tokens.is_cpu or torch.compiler.is_exporting():
        return torch.cat([tokens, pad[None]]).index_select(0, index)
    rows = tokens.index_select(0, index.clamp(max=count - 1))
    rows[index == count] = pad  # touches the pad rows alone, but would make a GPU wait
    return rows


def _attend(qkv: Tensor, pad: Tensor, bias: Tensor, layout: Layout, scale: float) -> Tensor:
    heads, slots, channels = bias.shape[0], bias.shape[1], qkv.shape[1] // 3
    out = qkv.new_empty(qkv.shape[0] + 1, channels)  # pad slots land in the spare row
    for index, mask in _strips(qkv, bias.to(qkv.dtype), layout):
        rows = _gather(qkv, pad, index, layout.padded).view(-1, slots, 3, heads, channels // heads)
        q, k, v = (part.transpose(1, 2) for part in rows.unbind(2))  # (windows, heads, slots, d)
        attended = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        out[index.flatten()] = attended.transpose(1, 2).reshape(-1, channels)
    return out[:-1]


class _Attention(torch.autograd.Function):
    """Keeps only `qkv` for the backward pass, which computes the scores again."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, pad: Tensor, bias: Tensor, layout: Layout, scale: float
    ) -> Tensor:
        ctx.save_for_backward(qkv, pad, bias)
        ctx.layout, ctx.scale = layout, scale
        with sdpa_kernel(_SDPA):  # a mask that requires a gradient would turn the fused ones off
            return _attend(qkv, pad, bias.detach(), layout, scale)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, pad, bias = ctx.saved_tensors
        layout, (count, width), (heads, slots, _) = ctx.layout, qkv.shape, bias.shape
        depth = width // 3 // heads
        grad_qkv = qkv.new_empty(count + 1, width)
        grad_pad, grad_bias = torch.zeros_like(pad), torch.zeros_like(bias)
        no_grad = grad.new_zeros(grad.shape[1])
        for index, mask in _strips(qkv, bias, layout):
            # Each is (windows, heads, slots, depth).
            rows = _gather(qkv, pad, index, layout.padded).view(-1, slots, 3, heads, depth)
            q, k, v = rows.permute(2, 0, 3, 1, 4).contiguous()
            grad_out = _gather(grad, no_grad, index, layout.padded).view(-1, slots, heads, depth)
            grad_out = grad_out.transpose(1, 2).contiguous()

            weights = torch.add(mask, q @ k.mT, alpha=ctx.scale).softmax(-1)
            grad_scores = torch._softmax_backward_data(
                (grad_out @ v.mT).to(weights.dtype), weights, -1, weights.dtype
            )
            grad_bias += grad_scores.sum(0)
            grad_scores = grad_scores.mul_(ctx.scale).to(q.dtype)
            grads = grad_scores @ k, grad_scores.mT @ q, weights.mT.to(q.dtype) @ grad_out
            rows = torch.stack([part.transpose(1, 2) for part in grads], 2).view(-1, width)

            grad_qkv[index.flatten()] = rows
            if layout.padded:
                grad_pad += (index.flatten() == count).to(rows.dtype) @ rows
        return grad_qkv[:-1], grad_pad, grad_bias, None, None
