"""Per-token layers on (tokens, channels): less memory traffic, fewer saved activations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops.dispatch import exporting, is_stock, strip_rows


def kept_images(x: Tensor, drop: float) -> Tensor:
    """Stochastic depth: 0 for an image that skips a branch, else 1. It draws as mmdet does."""
    if not drop:
        return torch.ones(len(x), device=x.device)
    return (1 - drop + torch.rand(len(x), device=x.device)).floor()


def in_strips(function: Callable[[Tensor], Tensor], tokens: Tensor, width: int) -> Tensor:
    """Apply a per-token `function`, whose widest intermediate has `width` channels."""
    rows = strip_rows(tokens, width)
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


def linear(layer: Any, tokens: Tensor) -> Tensor:
    """Apply a linear layer or a 1×1 convolution."""
    if is_stock(layer):
        return F.linear(tokens, layer.weight.flatten(1), layer.bias)
    return layer(tokens[..., None, None] if layer.weight.dim() == 4 else tokens).flatten(1)


def linear_after(cheap: Callable[..., Tensor], inputs: tuple[Tensor, ...], layer: Any) -> Tensor:
    """`linear(layer, cheap(*inputs))`, computing `cheap` again in the backward pass."""
    if not torch.is_grad_enabled() or exporting() or not is_stock(layer):
        return linear(layer, cheap(*inputs))
    return _LinearAfter.apply(cheap, layer.weight.flatten(1), layer.bias, *inputs)


class _LinearAfter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cheap: Callable, weight: Tensor, bias: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        device = weight.device.type
        ctx.cheap = cheap
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.save_for_backward(weight, *inputs)
        return F.linear(cheap(*inputs), weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            hidden = ctx.cheap(*inputs)
        grad_weight = grad.T @ hidden.to(grad.dtype) if ctx.needs_input_grad[1] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grad_inputs = torch.autograd.grad(hidden, inputs, grad @ weight.to(grad.dtype))
        return None, grad_weight, grad_bias, *grad_inputs
