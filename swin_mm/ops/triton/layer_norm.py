# ruff: noqa: ANN001, ANN202 (Triton reads annotations as its own types)
# mypy: allow-untyped-defs
"""LayerNorm in float32 that reads and writes any precision, several tokens to a program.

Under autocast, torch's own makes a float32 copy on each side, and gives a narrow token a whole
block of threads.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.precision import compute_dtype
from swin_mm.ops.triton import launch, programs

_TILE = 2048  # values that a program holds


@triton.jit
def _standardise(x, tile, tokens, eps, CHANNELS: tl.constexpr, ROWS: tl.constexpr, column):
    """A tile's offsets, which of them exist, its values at unit variance, and 1 / deviation."""
    row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    offset, exists = row * CHANNELS + column, (row < tokens) & (column < CHANNELS)
    values = tl.load(x + offset, exists, 0.0).to(tl.float32)
    centred = tl.where(exists, values - tl.sum(values, 1)[:, None] / CHANNELS, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / CHANNELS + eps)
    return offset, exists, centred * inverse, inverse


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    x, weight, bias, out, tokens: tl.int64, eps,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    offset, exists, unit, _ = _standardise(x, tl.program_id(0), tokens, eps, CHANNELS, ROWS, column)
    scale = tl.load(weight + column, column < CHANNELS, 0.0)
    tl.store(out + offset, unit * scale + tl.load(bias + column, column < CHANNELS, 0.0), exists)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    x, weight, bias, out, grad_out, grad_x, shares, tokens: tl.int64, eps,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Also writes `out` again. `shares` is (programs, 2, channels), for the weight and the bias."""
    column = tl.arange(0, COLUMNS)[None, :]
    scale = tl.load(weight + column, column < CHANNELS, 0.0)
    shift = tl.load(bias + column, column < CHANNELS, 0.0)
    grad_scale = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_shift = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        offset, exists, unit, inverse = _standardise(x, tile, tokens, eps, CHANNELS, ROWS, column)
        grad = tl.load(grad_out + offset, exists, 0.0).to(tl.float32)
        tl.store(out + offset, unit * scale + shift, exists)
        grad_scale += grad * unit
        grad_shift += grad
        grad *= scale
        along = tl.sum(grad, 1)[:, None] + unit * tl.sum(grad * unit, 1)[:, None]
        tl.store(grad_x + offset, (grad - along / CHANNELS) * inverse, exists)
    share = shares + tl.program_id(0) * 2 * CHANNELS + column
    tl.store(share, tl.sum(grad_scale, 0)[None, :], column < CHANNELS)
    tl.store(share + CHANNELS, tl.sum(grad_shift, 0)[None, :], column < CHANNELS)


@cache
def _settings(channels: int) -> dict[str, int]:
    columns = triton.next_power_of_2(channels)
    rows, warps = max(1, _TILE // columns), min(16, 4 * max(1, columns // _TILE))
    return dict(CHANNELS=channels, ROWS=rows, COLUMNS=columns, num_warps=warps)


def forward(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    """The norm over the last axis, in the precision that a linear layer would cast it to."""
    x, settings, tokens = x.contiguous(), _settings(x.shape[-1]), x.shape[:-1].numel()
    out, grid = torch.empty_like(x, dtype=compute_dtype(x)), (-(-tokens // settings["ROWS"]),)
    launch(_forward, grid, x, weight, bias, out, tokens, eps, **settings)
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, *, eps: float
) -> tuple[Tensor, ...]:
    """The output once more, and the gradients of `x`, `weight` and `bias`."""
    x, grad = x.contiguous(), grad.contiguous()
    settings, tokens = _settings(x.shape[-1]), x.shape[:-1].numel()
    grid = (min(programs(x.device), -(-tokens // settings["ROWS"])),)
    out, grad_x = torch.empty_like(grad), torch.empty_like(x)
    shares = x.new_empty(*grid, 2, x.shape[-1], dtype=torch.float32)
    launch(_backward, grid, x, weight, bias, out, grad, grad_x, shares, tokens, eps, **settings)
    return out, grad_x, *shares.sum(0)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, weight, bias)
        return forward(x, weight, bias, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(grad, *ctx.saved_tensors, eps=ctx.eps)[1:], None
