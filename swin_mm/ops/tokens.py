"""Per-token layers on (tokens, channels): less memory traffic, fewer saved activations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops import dispatch
from swin_mm.ops.conv import pointwise_conv
from swin_mm.ops.precision import upcast


def drop_path_mask(x: Tensor, drop: float) -> Tensor:
    """Stochastic depth: 0 for an image that skips a branch, else 1. It draws as mmdet does."""
    if not drop:
        return torch.ones(len(x), device=x.device)
    return (1 - drop + torch.rand(len(x), device=x.device)).floor()


def in_strips(function: Callable[[Tensor], Tensor], tokens: Tensor, width: int) -> Tensor:
    """Apply a per-token `function`, whose widest intermediate has `width` channels."""
    rows = dispatch.strip_rows(tokens, width)
    # Below about a thousand rows, reading the weights again costs more than the cache saves.
    strips = 1 if rows is None else len(tokens) // max(rows, 1024)
    if strips <= 1:
        return function(tokens)
    return torch.cat([function(strip) for strip in tokens.chunk(strips)])


def patches(x: Tensor) -> Tensor:
    """(N, H, W, C) to (N, H / 2, W / 2, 2, 2, C); odd sides are padded with zeros."""
    batch, height, width, channels = x.shape
    rows, columns = (height + 1) // 2, (width + 1) // 2
    if torch.compiler.is_exporting() or height % 2 or width % 2:
        x = F.pad(x, (0, 0, 0, 2 * columns - width, 0, 2 * rows - height))
    return x.reshape(batch, rows, 2, columns, 2, channels).transpose(2, 3)


def by_position(parameter: Tensor) -> Tensor:
    """Reorder a last axis of (C, 2, 2) to that of `patches`: cheaper than reordering the map."""
    return parameter.unflatten(-1, (-1, 4)).mT.flatten(-2)


def project(layer: Any, tokens: Tensor) -> Tensor:
    """Apply a linear layer or a 1×1 convolution."""
    convolves = layer.weight.dim() == 4
    if not dispatch.is_stock(layer):
        return layer(tokens[..., None, None] if convolves else tokens).flatten(1)
    apply = pointwise_conv if convolves and dispatch.convolves_in_tf32(tokens) else F.linear
    return apply(tokens, layer.weight.flatten(1), layer.bias)


class Cheap(NamedTuple):
    """A function whose output costs less to compute again than to keep."""

    forward: Callable[..., Tensor]
    backward: Callable[..., tuple[Tensor, ...]]  # (grad, *inputs) to (output, *their gradients)


GELU = Cheap(F.gelu, lambda grad, x: (F.gelu(x), torch.ops.aten.gelu_backward(grad, x)))
RELU6 = Cheap(
    F.relu6, lambda grad, x: (F.relu6(x), torch.ops.aten.hardtanh_backward(grad, x, 0, 6))
)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def _layer_norm_backward(grad: Tensor, *inputs: Tensor, eps: float) -> tuple[Tensor, ...]:
    leaves = [upcast(tensor).detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        out = _layer_norm(*leaves, eps=eps)
    return out, *torch.autograd.grad(out, leaves, grad)


def project_normed(norm: Any, layer: Any, tokens: Tensor, kernels: bool) -> Tensor:
    """`layer(norm(tokens))` for a LayerNorm, by our Triton kernel if it is allowed and can."""
    if not (dispatch.is_stock(norm) and dispatch.is_stock(layer)):
        return layer(norm(tokens))
    passes: tuple[Callable, Callable] = _layer_norm, _layer_norm_backward
    if kernels and dispatch.triton_normalises(tokens, norm):
        from swin_mm.ops.triton import layer_norm

        passes = layer_norm.forward, layer_norm.backward
    cheap = Cheap(*(partial(function, eps=norm.eps) for function in passes))
    return project_after(cheap, (tokens, norm.weight, norm.bias), layer)


def project_after(cheap: Cheap, inputs: tuple[Tensor, ...], layer: Any) -> Tensor:
    """`project(layer, cheap(*inputs))`, computing `cheap` again in the backward pass."""
    plain = dispatch.is_stock(layer) and not dispatch.exporting()
    in_tf32 = layer.weight.dim() == 4 and dispatch.convolves_in_tf32(inputs[0])
    if in_tf32 or not (plain and torch.is_grad_enabled()):
        return project(layer, cheap.forward(*inputs))
    return _ProjectAfter.apply(cheap, layer.weight.flatten(1), layer.bias, *inputs)


class _ProjectAfter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cheap: Cheap, weight: Tensor, bias: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        ctx.cheap = cheap
        ctx.save_for_backward(weight, *inputs)
        return F.linear(cheap.forward(*inputs), weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *inputs), (_, of_weight, of_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        hidden, *grad_inputs = ctx.cheap.backward(grad @ weight.to(grad.dtype), *inputs)
        grad_weight = grad.T @ hidden.to(grad.dtype) if of_weight else None
        return None, grad_weight, grad.sum(0) if of_bias else None, *grad_inputs
