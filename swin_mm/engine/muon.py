"""AdamW, with Muon's steps (Jordan et al., 2024) for the matrices that start from random values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swin_mm.ops.cpu.matmul import product
from swin_mm.registry import OPTIMIZERS

_QUINTIC = 3.4445, -4.7750, 2.0315  # five rounds take any singular value from 0.002 to about 1
_BLOCK = 256  # of the shorter side, treated together: the cost for each weight grows with it


def orthogonalised(matrix: Tensor) -> Tensor:
    """(..., rows, columns) with its singular values all near 1.

    The Newton-Schulz rounds run on the small Gram matrix, so the wide one is multiplied twice.
    """
    gram, (a, b, c) = product(matrix, matrix.mT), _QUINTIC
    if gram.is_cuda:  # the rounds would magnify TF32's errors, if it is switched on
        gram = gram.double()
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    squares = (gram * identity).sum((-2, -1), keepdim=True).clamp(min=1e-30)
    total, gram = identity * squares.rsqrt(), gram / squares
    for left in reversed(range(5)):
        factor = a * identity + b * gram + c * product(gram, gram)
        total, gram = (
            product(factor, total),
            product(product(factor, gram), factor) if left else gram,
        )
    return product(total.to(matrix.dtype), matrix)


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """In a group with `muon=gain`, a matrix moves equally along all directions of its momentum.

    Adam's steps in a fresh layer nearly all lie along its inputs' mean, which wastes a short run.
    A gain of 1 gives steps of the size of Adam's, a fifth of the learning rate for each weight.
    """

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, **options)
        self._step_supports_amp_scaling = False  # the float16 scaler must skip bad steps itself

    @torch.no_grad()
    def step(self, closure: Callable | None = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon") else ():
                if weight.dim() > 1 and weight.grad is not None:
                    self._move(weight, weight.grad, group)
                    weight.grad = None  # so that AdamW passes over it
        return super().step(closure)

    def _move(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[weight], group["betas"][0]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        ahead = gradient.lerp_(state["exp_avg"].lerp_(gradient, 1 - beta), beta)  # Nesterov's
        wide = ahead.flatten(1)  # (outputs, inputs × taps)
        if is_tall := wide.shape[0] > wide.shape[1]:
            wide = wide.T.contiguous()
        rows, columns = wide.shape
        blocks = wide.reshape(-1, rows if rows % _BLOCK else _BLOCK, columns)
        step = orthogonalised(blocks).view(rows, columns)
        size = 0.2 * group["muon"] * columns**0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_((step.T if is_tall else step).reshape(weight.shape), alpha=group["lr"] * size)
