"""Per-token layers on (tokens, channels): less memory traffic, fewer saved activations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops.dispatch import exporting

_STRIP = 1 << 20  # elements of a strip's widest tensor: it stays in a CPU's last-level cache


def strip_rows(like: Tensor, width: int) -> int | None:
    """How many rows of `width` elements to process at a time; None for all of them."""
    if not like.is_cpu or exporting():
        return None
    return max(1, _STRIP * torch.get_num_threads() // width)


def in_strips(function: Callable[[Tensor], Tensor], tokens: Tensor, width: int) -> Tensor:
    """Apply a per-token `function`, whose widest intermediate has `width` channels."""
    rows = strip_rows(tokens, width)
    # Below about a thousand rows, reading the weights again costs more than the cache saves.
    strips = 1 if rows is None else len(tokens) // max(rows, 1024)
    if strips <= 1:
        return function(tokens)
    return torch.cat([function(strip) for strip in tokens.chunk(strips)])


def linear_after(
    cheap: Callable[..., Tensor], inputs: tuple[Tensor, ...], weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`linear(cheap(*inputs))`, computing `cheap` again in the backward pass, not keeping it."""
    if not torch.is_grad_enabled() or exporting():
        return F.linear(cheap(*inputs), weight, bias)
    return _LinearAfter.apply(cheap, weight, bias, *inputs)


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
