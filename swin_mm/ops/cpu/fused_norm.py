"""Norm layers of float32 (N, H, W, C) maps on a CPU, alone or before a convolution."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.cpu import token_kernels, window_kernels
from swin_mm.ops.cpu.host import empty, parallel_for
from swin_mm.ops.cpu.token_kernels import LANES, PARTS


def array(x: Tensor) -> ndarray:
    return x.detach().contiguous().numpy()


def rows_of(x: Tensor) -> ndarray:
    return array(x).reshape(-1, x.shape[-1])


def affine_of(channels: int, *centre_scale_shift: Tensor | ndarray | float) -> ndarray:
    affine = np.empty((3, channels), np.float32)
    for row, values in zip(affine, centre_scale_shift, strict=True):
        row[:] = array(values) if isinstance(values, Tensor) else values
    return affine


def _floor(relu: bool) -> float:
    """The least value that passes. Under ReLU, zero itself passes no gradient."""
    return float(np.finfo(np.float32).tiny) if relu else -np.inf


class Norm:
    """One call of a norm layer on `x`, to be applied in strips. It updates running statistics."""

    def __init__(self, layer: Any, x: Tensor, relu: bool = False) -> None:
        self.floor = _floor(relu)
        centre: Any
        channels, centre, self.eps = x.shape[-1], 0.0, -1.0
        self.inverse, self.by_batch = np.ones(channels, np.float32), False
        if not hasattr(layer, "running_mean"):
            self.eps = float(layer.eps)
        else:
            centre, variance = layer.running_mean, layer.running_var
            self.by_batch = layer.training and x.numel() > channels  # as in `batch_norm`
            if self.by_batch:
                layer.num_batches_tracked += 1
                image = x.detach().permute(0, 3, 1, 2)
                centre, variance = torch.batch_norm_update_stats(
                    image, centre, variance, layer.momentum
                )
            self.inverse = array((variance + layer.eps).rsqrt())
        self.affine = affine_of(channels, centre, array(layer.weight) * self.inverse, layer.bias)

    def forward(self, x: ndarray, order: ndarray, out: Tensor) -> Tensor:
        arguments = x, order, out.numpy().reshape(-1, x.shape[1]), self.affine, self.eps, self.floor
        parallel_for(token_kernels.normalise, PARTS, *arguments)
        return out

    def new_sums(self) -> ndarray:
        return np.zeros((PARTS, 2, len(self.inverse)), np.float32)

    def backward(
        self, x: ndarray, order: ndarray, grad: ndarray, base: ndarray, out: ndarray, sums: ndarray
    ) -> None:
        arguments = x, order, grad, self.affine, self.eps, self.floor, base, out, sums
        parallel_for(token_kernels.normalise_backward, PARTS, *arguments)

    def finish(self, x: ndarray, grad_x: ndarray, sums: ndarray) -> tuple[Tensor, Tensor]:
        """Add the batch statistics' share to `grad_x`; return the weight's and bias's gradients."""
        grad_weight, grad_bias = sums[:, 0].sum(0) * self.inverse, sums[:, 1].sum(0)
        if self.by_batch:
            centre, factor = self.affine[0], self.affine[1] / -len(x)
            derivative = factor * self.inverse * grad_weight
            affine = affine_of(len(centre), centre, derivative, factor * grad_bias)
            arguments = grad_x, np.arange(len(x)), x, affine, grad_x
            parallel_for(token_kernels.add_rows, PARTS, *arguments)
        return torch.from_numpy(grad_weight), torch.from_numpy(grad_bias)

    def gradients(self, x: Tensor, grad: Tensor, base: Tensor, out: Tensor) -> tuple[Tensor, ...]:
        """The whole backward pass at once: x's gradient plus `base`, in `out`, and the layer's."""
        tokens, sums = rows_of(x), self.new_sums()
        order = np.arange(len(tokens))
        self.backward(tokens, order, rows_of(grad), rows_of(base), rows_of(out), sums)
        return out, *self.finish(tokens, rows_of(out), sums)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.norm, tokens = norm, rows_of(x)
        ctx.save_for_backward(x)
        return norm.forward(tokens, np.arange(len(tokens)), empty(x.shape, x))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return None, *ctx.norm.gradients(x, grad, x[:0], empty(x.shape, x))


def normalise(layer: Any, x: Tensor, relu: bool = False) -> Tensor:
    x = x.contiguous()
    return _Normalise.apply(Norm(layer, x, relu), x, layer.weight, layer.bias)


def normalise_in_place(layer: Any, x: Tensor, relu: bool) -> Tensor:
    """GroupNorm or a frozen BatchNorm, then ReLU if asked, where no gradient is needed."""
    x = x.contiguous()
    tokens = x.numpy().reshape(len(x), -1, x.shape[-1])
    affine = np.empty((3, len(x), x.shape[-1]), np.float32)
    if hasattr(layer, "num_groups"):
        affine[0], variance = _group_moments(tokens, layer.num_groups)
    else:
        affine[0], variance = array(layer.running_mean), array(layer.running_var)
    affine[1], affine[2] = array(layer.weight) / np.sqrt(variance + layer.eps), array(layer.bias)
    parallel_for(token_kernels.rescale, x.shape[:3].numel(), tokens, affine, _floor(relu))
    return x


def _group_moments(x: ndarray, groups: int) -> tuple[ndarray, ndarray]:
    """The (N, C) mean and variance of each channel's group, for x (N, tokens, C)."""
    (batch, tokens, channels), parts = x.shape, -(-x.shape[1] // 512)
    sums = np.zeros((batch, parts, 2, channels), np.float32)
    parallel_for(token_kernels.channel_sums, batch * parts, x, sums)
    offset, squares = sums.sum(1, np.float64).swapaxes(0, 1).reshape(2, batch, groups, -1) / tokens
    means = x[:, 0].reshape(offset.shape) + offset
    moments = means.mean(2), (squares - offset**2).mean(2).clip(0) + means.var(2)
    return moments[0].repeat(channels // groups, 1), moments[1].repeat(channels // groups, 1)


def _depthwise(
    x: Tensor, norm: Norm, weight: Tensor, bias: Tensor, grad: Tensor
) -> tuple[Tensor, ndarray]:
    (batch, height, _, channels), side = x.shape, weight.shape[2]
    blocks = array(weight.reshape(channels // LANES, LANES, side * side).mT)
    bands = batch * -(-height // window_kernels.TILE)
    out = empty(x.shape, x)
    sums = np.zeros((bands if len(grad) else 0, *blocks.shape), np.float32)
    arguments = array(x), norm.affine, blocks, side, array(bias), out.numpy(), array(grad), sums
    parallel_for(window_kernels.depthwise, bands * len(blocks), *arguments)
    return out, sums


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.norm, (weight, bias) = norm, parameters[2:]
        ctx.save_for_backward(x, weight, bias)
        return _depthwise(x, norm, weight, bias, x[:0])[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias), grad = ctx.saved_tensors, grad.contiguous()
        inner, sums = _depthwise(x, ctx.norm, weight.flip(2, 3), bias, grad)
        grad_weight = torch.from_numpy(sums.sum(0)).mT.reshape(weight.shape).flip(2, 3)
        grad_bias = grad.flatten(0, 2).sum(0)
        return None, *ctx.norm.gradients(x, inner, grad, inner), grad_weight, grad_bias


def add_depthwise(x: Tensor, norm: Any, convolution: Any) -> Tensor:
    """`x + convolution(norm(x))`, for a BatchNorm and a size-keeping depthwise convolution."""
    x = x.contiguous()
    parameters = norm.weight, norm.bias, convolution.weight, convolution.bias
    return _Depthwise.apply(Norm(norm, x), x, *parameters)
