"""A block's residual branches as single autograd nodes, for float32 maps on a CPU.

Attention and the MLP are both `x + second(mix(first(norm(x))))`. They run in cache-sized strips
of tokens, with one kernel between each two matrix products, and keep only `x` and the first
product for the backward pass. Nothing derived from the weights outlives a call and its backward.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.cpu import token_kernels, window_kernels
from swin_mm.ops.cpu.fused_norm import Norm, affine_of, array, rows_of
from swin_mm.ops.cpu.host import empty, in_shares, parallel_for, scratch
from swin_mm.ops.cpu.matmul import matmul
from swin_mm.ops.cpu.token_kernels import LANES, PARTS
from swin_mm.ops.dispatch import rounds, strip_rows, strip_threads
from swin_mm.ops.tokens import drop_path_mask
from swin_mm.ops.windows import Layout

_MIN_ROWS = 1024  # with fewer, reading the weights again costs more than the cache saves
_WEIGHTS = slice(7, 10)  # of `_Branch.forward`'s arguments: `first`, its bias and `second`


def _runs(items: int, rows: int, first: Tensor) -> Iterator[slice]:
    """Split `items`, which hold `rows` tokens in all, into strips of the layer `first`."""
    strips = max(1, rows // max(strip_rows(first, len(first)) or 0, _MIN_ROWS))
    strips = min(items, strips * strip_threads(rows))
    return (slice(items * i // strips, items * (i + 1) // strips) for i in range(strips))


class _Activation:
    """The middle of an MLP. `order` lists the tokens to compute; `strips` are runs of it."""

    buffer = "hidden"  # it works in place, unless its input is kept

    def __init__(self, x: Tensor, drop: float, first: Tensor, gelu: bool) -> None:
        self.gelu, self.rounds = gelu, rounds(x)
        self.order = np.flatnonzero(
            drop_path_mask(x, drop).bool().numpy().repeat(x.shape[1] * x.shape[2])
        )
        self.strips = list(_runs(len(self.order), len(self.order), first))

    def forward(self, strip: int, hidden: ndarray, bias: ndarray, out: ndarray) -> None:
        parallel_for(token_kernels.activate, PARTS, hidden, bias, out, self.gelu)

    def new_sums(self, width: int) -> tuple[ndarray, ...]:
        return (np.zeros((PARTS, width), np.float32),)

    def backward(
        self, strip: int, hidden: ndarray, bias: ndarray, out: ndarray, grad: Tensor, sums: tuple
    ) -> Tensor:
        """`forward` again, returning the gradient of `hidden`."""
        arguments = hidden, bias, out, self.gelu, grad.numpy(), *sums
        parallel_for(token_kernels.activate_backward, PARTS, *arguments)
        return grad


class _Attention:
    """The middle of an attention branch, whose tokens are ordered by window, without pads."""

    buffer = "output"

    def __init__(
        self, x: Tensor, drop: float, first: Tensor, bias: Tensor, layout: Layout, scale: float
    ) -> None:
        (heads, slots, _), self.rounds = bias.shape, rounds(x)
        windows = drop_path_mask(x, drop).bool().numpy().repeat(len(layout.index) // len(x))
        index = layout.index.numpy()[windows]
        real = index < x.shape[:3].numel()
        self.order, self.parts = index[real], -(-2 * PARTS // heads)
        self.bias = array(F.pad(bias.detach().mT, (0, -slots % LANES)))
        groups = np.zeros((len(index), self.bias.shape[2]), np.float32)
        if layout.groups is not None:
            groups[:, :slots] = layout.groups.numpy()[windows]
        self.settings = float(layout.penalty), self.bias, float(scale)
        self.strips: list[slice] = []
        self.windows = []
        for run in _runs(len(index), len(self.order), first):
            rows = real[run].cumsum().reshape(-1, slots)
            start = self.strips[-1].stop if self.strips else 0
            self.strips.append(slice(start, start + rows[-1, -1]))
            self.windows.append((rows * real[run] - 1, groups[run]))

    def _attend(self, strip: int, inputs: tuple, gradients: tuple) -> None:
        arguments = *inputs, *self.windows[strip], *self.settings, *gradients
        parallel_for(window_kernels.attend, self.parts * len(self.bias), self.parts, *arguments)

    def forward(self, strip: int, hidden: ndarray, bias: ndarray, out: ndarray) -> None:
        nothing = out[:0]
        self._attend(strip, (hidden, bias, out), (nothing, nothing, nothing, self.bias[None]))

    def new_sums(self, width: int) -> tuple[ndarray, ...]:
        shapes = (width,), self.bias.shape
        return tuple(np.zeros((self.parts, *shape), np.float32) for shape in shapes)

    def backward(
        self, strip: int, hidden: ndarray, bias: ndarray, out: ndarray, grad: Tensor, sums: tuple
    ) -> Tensor:
        grad_hidden = scratch("grad_hidden", hidden.shape, grad)
        self._attend(strip, (hidden, bias, out), (grad.numpy(), grad_hidden.numpy(), *sums))
        return grad_hidden


def _over_strips(mix: Any, work: Callable[[range], Any]) -> list[Any]:
    """Call `work` on each thread's run of strips."""
    strips, count = len(mix.strips), max(1, min(len(mix.strips), strip_threads(len(mix.order))))
    return in_shares(lambda i: work(range(strips * i // count, strips * (i + 1) // count)), count)


def _result(x: Tensor, order: ndarray) -> Tensor:
    """A map to write the tokens `order` into; dropped images pass through."""
    out = empty(x.shape, x)
    return out if len(order) == x.shape[:3].numel() else out.copy_(x)


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, norm: Norm, mix: Any, gain: float, keep: bool, x: Tensor, *parameters: Any
    ) -> Tensor:
        first, first_bias, second, second_bias = parameters[2:6]
        (width, channels), tokens = first.shape, rows_of(x)
        bias = np.zeros(width, np.float32) if first_bias is None else array(first_bias)
        closing = affine_of(channels, 0, gain, 0 if second_bias is None else gain * second_bias)
        saved = empty((len(mix.order), width), x) if keep else None
        out = x if isinstance(mix, _Activation) and not keep else _result(x, mix.order)
        first_t, second_t, results = first.T, second.T, rows_of(out)

        waiting = iter(range(len(mix.strips)))  # no strip depends on its thread, so none waits

        def compute(_: range) -> None:
            for i in waiting:
                order = mix.order[strip := mix.strips[i]]
                rows = norm.forward(tokens, order, scratch("input", (len(order), channels), x))
                hidden = (
                    scratch("hidden", (len(order), width), x) if saved is None else saved[strip]
                )
                mixed = scratch(mix.buffer, (len(order), second.shape[1]), x)
                matmul(rows, first_t, hidden, mix.rounds)
                mix.forward(i, hidden.numpy(), bias, mixed.numpy())
                matmul(mixed, second_t, rows, mix.rounds)
                arguments = tokens, order, rows.numpy(), closing, results
                parallel_for(token_kernels.add_rows, PARTS, *arguments)

        _over_strips(mix, compute)
        ctx.norm, ctx.mix, ctx.gain, ctx.bias = norm, mix, gain, bias.copy()
        ctx.save_for_backward(x, saved, first, second)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, saved, first, second), norm, mix = ctx.saved_tensors, ctx.norm, ctx.mix
        (width, channels), tokens, gradient = first.shape, rows_of(x), rows_of(grad)
        needs_first, _, needs_second = ctx.needs_input_grad[_WEIGHTS]
        grad_x, opening = _result(grad, mix.order), affine_of(channels, 0, ctx.gain, 0)

        def compute(strips: range) -> list[Any]:
            norm_sums, mix_sums = norm.new_sums(), mix.new_sums(width)
            grad_bias = x.new_zeros(channels)
            new = empty if strips else lambda shape, like: like.new_zeros(shape)
            grad_first = new(first.shape, x) if needs_first else None
            grad_second = new(second.shape, x) if needs_second else None
            for i in strips:
                order, add = mix.order[strip := mix.strips[i]], i > strips.start
                rows = scratch("input", (len(order), channels), x)
                mixed, grad_mixed = (
                    scratch(name, (len(order), second.shape[1]), x) for name in ("hidden", "output")
                )
                arguments = gradient, order, rows.numpy(), opening, -1.0, -np.inf
                parallel_for(token_kernels.normalise, PARTS, *arguments)
                grad_bias += rows.sum(0)
                matmul(rows, second, grad_mixed, mix.rounds)
                inputs = array(saved[strip]), ctx.bias, mixed.numpy()
                grad_hidden = mix.backward(i, *inputs, grad_mixed, mix_sums)
                if grad_second is not None:
                    matmul(rows.T, mixed, grad_second, mix.rounds, add=add)
                if grad_first is not None:
                    norm.forward(tokens, order, rows)
                    matmul(grad_hidden.T, rows, grad_first, mix.rounds, add=add)
                matmul(grad_hidden, first, rows, mix.rounds)
                norm.backward(tokens, order, rows.numpy(), gradient, rows_of(grad_x), norm_sums)
            return [grad_first, grad_second, grad_bias, norm_sums, *mix_sums]

        totals: list[Any] = [
            None if parts[0] is None else reduce(iadd, parts)
            for parts in zip(*_over_strips(mix, compute), strict=True)
        ]
        grad_first, grad_second, grad_bias, norm_sums, *mix_sums = totals
        grad_first_bias, *tables = (torch.from_numpy(sums.sum(0)) for sums in mix_sums)
        grads = [
            *(None, None, None, None, grad_x, *norm.finish(tokens, rows_of(grad_x), norm_sums)),
            *(grad_first, grad_first_bias, grad_second, grad_bias),
            *(table[..., : table.shape[1]].mT for table in tables),
        ]
        return tuple(g if n else None for g, n in zip(grads, ctx.needs_input_grad, strict=True))


def _branch(x: Tensor, layers: tuple, mix: Any, drop: float, *tables: Tensor) -> Tensor:
    norm, first, second = layers
    x = x.contiguous()
    inputs = (
        *(x, norm.weight, norm.bias),
        *(first.weight.flatten(1), first.bias, second.weight.flatten(1), second.bias, *tables),
    )
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    return _Branch.apply(Norm(norm, x), mix, 1 / (1 - drop), keep, *inputs)


def add_attention(
    x: Tensor, layers: tuple, drop: float, bias: Tensor, layout: Layout, scale: float
) -> Tensor:
    """`x` (N, H, W, C) plus window attention; `layers` are the norm, qkv and the projection."""
    mix = _Attention(x, drop, layers[1].weight, bias, layout, scale)
    return _branch(x, layers, mix, drop, bias)


def add_mlp(x: Tensor, layers: tuple, drop: float, gelu: bool) -> Tensor:
    """`x` plus an MLP with GELU or ReLU6; `layers` are the norm and the two linear layers.

    Where no gradient needs it, `x` is overwritten.
    """
    return _branch(x, layers, _Activation(x, drop, layers[1].weight, gelu), drop)
