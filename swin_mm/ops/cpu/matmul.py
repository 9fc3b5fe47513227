"""The one matmul of our CPU kernels, and a linear layer on it.

MKL runs at AVX2's speed on AMD's CPUs, so those with AVX-512 get our kernel. It is about as fast
as oneDNN's, and also writes in place, takes any transposes, and needs no bfloat16 copies.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from swin_mm.ops import dispatch
from swin_mm.ops.cpu import host

_THREAD_WORK = 1 << 21  # multiply-adds that repay waking a thread


def _matrix(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), x.stride(0) if x.dim() == 3 else 0, x.stride(-2), x.stride(-1)


def _grid(batch: int, m: int, n: int, threads: int) -> tuple[int, int, int]:
    """The pieces down and across each matrix with which the threads copy the least."""
    pieces = threads if batch % threads and batch < 8 * threads else 1
    downs = (down for down in range(1, pieces + 1) if pieces % down == 0)
    down = min(downs, key=lambda down: down * n + pieces // down * m)
    return batch, down, pieces // down


def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    rounds: bool = False,
    *,
    bias: Tensor | None = None,
    add: bool = False,
    relu: bool = False,
) -> Tensor:
    """out = a @ b + bias, or += with `add`, then ReLU if asked, for matrices or batches of them.

    With `rounds`, the operands are rounded to bfloat16. No gradient is recorded.
    """
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dim() > 3 or b.shape != (*a.shape[:-2], k, n) or out.shape != (*a.shape[:-1], n):
        raise RuntimeError(f"cannot multiply {a.shape} by {b.shape} into {out.shape}")
    if out.stride(-1) != 1 and out.stride(-2) == 1 and bias is None:
        return matmul(b.mT, a.mT, out.mT, rounds, add=add, relu=relu).mT
    if dispatch.own_matmul(a, b, out) and out.stride(-1) == 1:
        from swin_mm.ops.cpu import matmul_kernel  # loads numba

        a, b = (x if 1 in x.stride()[-2:] else x.contiguous() for x in (a, b))
        batch = len(a) if a.dim() == 3 else 1
        bias = None if bias is None else bias.to(out).expand(n).contiguous()
        threads = min(host.threads(), batch * m * n * k // _THREAD_WORK + 1)
        work = host.scratch("matmul", (threads, matmul_kernel.WORK), out)
        host.parallel_for(
            matmul_kernel.multiply,
            *(threads, threads, _grid(batch, m, n, threads), (m, n, k)),
            *(_matrix(a), _matrix(b), _matrix(out), 0 if bias is None else bias.data_ptr()),
            *(add, relu, rounds, work.data_ptr()),
        )
        return out
    with torch.no_grad():
        if rounds:
            (out.add_ if add else out.copy_)(a.bfloat16() @ b.bfloat16())
        else:
            (out.addmm_ if a.dim() == 2 else out.baddbmm_)(a, b, beta=int(add))
        if bias is not None:
            out += bias
        return out.relu_() if relu else out


def _product(a: Tensor, b: Tensor, rounds: bool) -> Tensor:
    return matmul(a, b, host.empty((*a.shape[:-1], b.shape[-1]), a), rounds)


def _rows(x: Tensor, weight: Tensor) -> Tensor:
    """`x` as one matrix, or as one for each matrix of `weight`."""
    return x.flatten(weight.dim() - 2, -2) if x.dim() > 1 else x[None]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        ctx.rounds, out = dispatch.rounds(x), host.empty((*x.shape[:-1], weight.shape[-2]), x)
        matmul(_rows(x, weight), weight.mT, _rows(out, weight), ctx.rounds, bias=bias, relu=relu)
        ctx.save_for_backward(x, weight, out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, activated = ctx.saved_tensors
        of_x, of_weight, of_bias, _ = ctx.needs_input_grad
        if activated is not None:
            masked = host.empty(grad.shape, x)
            grad = torch.ops.aten.threshold_backward(grad, activated, 0, grad_input=masked)
        grad, rows = _rows(grad, weight), _rows(x, weight)
        return (
            _product(grad, weight, ctx.rounds).view(x.shape) if of_x else None,
            _product(grad.mT, rows, ctx.rounds) if of_weight else None,
            grad.flatten(0, -2).sum(0) if of_bias else None,
            None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`F.linear`, then ReLU if asked. `weight` may hold a matrix for each item of the batch.

    On a CPU, a float32 `x` gives a float32 result under autocast too.
    """
    if dispatch.own_matmul(x, weight):
        return _Linear.apply(x, weight, bias, relu)
    if weight.dim() == 2:
        out = F.linear(x, weight, bias)
    else:
        out = torch.baddbmm(x.new_zeros(()) if bias is None else bias, _rows(x, weight), weight.mT)
        out = out.unflatten(1, x.shape[1:-1])
    out = dispatch.like_input(out, x)
    return out.relu_() if relu else out


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in the operands' own precision, with no gradient."""
    return _product(a, b, False) if dispatch.own_matmul(a, b) else a @ b


class Linear(nn.Linear):
    """`nn.Linear` on our matmul."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        from swin_mm.ops.cpu import matmul_kernel  # loads numba

        (rows, columns), out = x.shape[-2:], host.empty(x.mT.shape, x)
        items = x.shape[:-2].numel() * -(-columns // 16)
        host.parallel_for(
            matmul_kernel.transpose, items, (rows, columns), _matrix(x), out.data_ptr()
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return transposed(grad)


def transposed(x: Tensor) -> Tensor:
    """`x.mT.contiguous()` of a matrix or a batch of them. torch moves one value at a time."""
    if dispatch.own_matmul(x) and x.stride(-1) == 1:
        return _Transposed.apply(x)
    return x.mT.contiguous()
