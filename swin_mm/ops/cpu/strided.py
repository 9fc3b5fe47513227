"""A 3×3 convolution of stride 2 whose weight gradient is a matrix product.

For channels-last maps on a CPU, torch's own takes about five times as long.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.cpu.matmul import matmul
from swin_mm.ops.dispatch import rounds

_ROWS = 16  # of the output, whose patches stay in the cache


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.rounds = rounds(x)
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(x, weight, bias, stride=2, padding=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad_x = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            geometry = [2, 2], [1, 1], [1, 1], False, [0, 0], 1
            grad_x, _, _ = torch.ops.aten.convolution_backward(
                grad, x, weight, None, *geometry, [True, False, False]
            )
        grad = grad.permute(0, 2, 3, 1).contiguous()
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        # (N, rows, columns, 3, 3, in_channels)
        patches = padded.unfold(1, 3, 2).unfold(2, 3, 2).permute(0, 1, 2, 4, 5, 3)
        total = weight.new_zeros(len(weight), weight[0].numel())
        for g, inputs in zip(grad.split(_ROWS, 1), patches.split(_ROWS, 1), strict=True):
            rows = inputs.reshape(-1, total.shape[1])
            matmul(g.flatten(0, 2).T, rows, total, ctx.rounds, add=True)
        grad_weight = total.view(len(weight), 3, 3, -1).permute(0, 3, 1, 2)
        return grad_x, grad_weight, grad.flatten(0, 2).sum(0)


def halving_conv3x3(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv2d(x, weight, bias, stride=2, padding=1)`."""
    return _Convolution.apply(x, weight, bias)
