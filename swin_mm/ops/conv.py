"""Convolution layers that keep torch's parameters and results, and pick the fastest method."""

from functools import cache
from operator import mod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_mm.ops import dispatch
from swin_mm.ops.cpu.matmul import linear, transposed
from swin_mm.ops.norm import batch_norm

BatchNorm = nn.modules.batchnorm._BatchNorm


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """A 3×3 convolution with one pixel of zero padding, then ReLU if asked."""
    # What does not fit goes to torch, which says why.
    fits = dispatch.plain_cpu(x) and x.dim() == 4 and weight.shape[1:] == (x.shape[1], 3, 3)
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    # Zero filters fill a wide layer's last vector, as for RetinaNet's 720 class scores.
    count = len(weight)
    spare = -count % dispatch.LANES * (count > 2 * dispatch.LANES)
    if fits and weight.dtype == x.dtype and (side := dispatch.winograd_tile(x, count + spare)):
        from swin_mm.ops.cpu import winograd  # loads numba

        if not spare:
            return winograd.convolve(x, weight, bias, side, relu)
        weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare))
        bias = None if bias is None else F.pad(bias, (0, spare))
        return winograd.convolve(x, weight, bias, side, relu)[:, :count]
    # Where Winograd could have run, the map is too small to repay it, and so are its patches.
    if fits and dispatch.uses_kernels(x, *weight.shape[:2]) and dispatch.own_matmul(x, weight):
        patches = F.unfold(x, 3, padding=1).mT.unflatten(1, x.shape[2:])  # (N, H, W, C · 3 · 3)
        return linear(patches, weight.flatten(1), bias, relu).permute(0, 3, 1, 2)
    out = dispatch.like_input(F.conv2d(x, weight, bias, padding=1), x)
    return out.relu_() if relu else out


def pointwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`linear` in place of a 1×1 convolution, with the precision that the convolution would get."""
    if not (dispatch.convolves_in_tf32(x) and x.numel()):
        return linear(x, weight, bias, relu)
    column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # (1, C, pixels, 1)
    out = F.conv2d(column, weight[..., None, None], bias)
    out = out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))
    return out.relu_() if relu else out


def is_3x3(conv: nn.Conv2d) -> bool:
    """Whether `conv` computes `conv3x3`."""
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation
    dense = conv.groups == 1 and conv.padding_mode == "zeros"
    return dense and geometry == ((3, 3), (1, 1), (1, 1), (1, 1))


def _tiles_its_input(conv: nn.Conv2d, x: Tensor) -> bool:
    """Whether `conv` is a linear layer on patches that cover `x` once, as a 1×1 one is."""
    plain = (conv.stride, conv.padding, conv.dilation) == (conv.kernel_size, (0, 0), (1, 1))
    if not (plain and dispatch.plain_cpu(x) and x.dim() == 4 and conv.groups == 1):
        return False
    return x.shape[1] == conv.in_channels and not any(
        map(mod, x.shape[2:], conv.stride, strict=True)
    )


class Conv2d(nn.Conv2d):
    """`nn.Conv2d`, by Winograd's method or our matmul where they win, and then channels-last."""

    def _conv_forward(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False
    ) -> Tensor:
        if is_3x3(self):
            return conv3x3(input, weight, bias, relu)
        if _tiles_its_input(self, input) and dispatch.own_matmul(input, weight):
            (rows, columns), x = self.stride, input.permute(0, 2, 3, 1)
            # (N, H / rows, W / columns, rows · columns · C)
            x = x.unflatten(2, (-1, columns)).unflatten(1, (-1, rows)).transpose(2, 3).flatten(3)
            return linear(x, weight.permute(0, 2, 3, 1).flatten(1), bias, relu).permute(0, 3, 1, 2)
        out = dispatch.like_input(super()._conv_forward(input, weight, bias), input)
        return out.relu_() if relu else out


class FusedBlock(nn.Module):
    """The forward pass of a convolution, norm and activation block, such as mmcv's ConvModule.

    A frozen BatchNorm is folded into the weights on each call, and ReLU into the convolution.
    """

    conv: Conv2d
    norm: Any
    activate: nn.Module
    with_activation: bool

    @property
    def observed(self) -> bool:
        """Whether a layer has hooks, which run only when it is called by itself."""
        return any(m._forward_hooks or m._forward_pre_hooks for m in self.children())

    @property
    def _frozen(self) -> bool:
        layer = self.norm
        return isinstance(layer, BatchNorm) and not layer.training and layer.track_running_stats

    @property
    def _has_relu(self) -> bool:
        return self.with_activation and type(self.activate) is nn.ReLU

    def _scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """The frozen BatchNorm as an affine map of each channel."""
        layer = self.norm
        scale = torch.rsqrt(layer.running_var + layer.eps) * (layer.weight if layer.affine else 1)
        return scale, (layer.bias if layer.affine else 0) - layer.running_mean * scale

    def forward(self, x: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        if self.observed or not (activate and norm):
            return super().forward(x, activate, norm)
        weight, bias = self.conv.weight, self.conv.bias
        if self._frozen and dispatch.folds_norm(x, weight):
            scale, shift = self._scale_and_shift()
            weight = weight * scale.view(-1, 1, 1, 1)
            bias = shift if bias is None else bias * scale + shift
        elif self.norm is not None:
            return self.finish(self.conv(x))
        out = self.conv._conv_forward(x, weight, bias, self._has_relu)
        return out if self._has_relu else self._activate(out)

    def finish(self, x: Tensor) -> Tensor:
        """Normalise and activate the convolution's output, which may be overwritten."""
        layer = self.norm
        in_place = not torch.is_grad_enabled() and (self._frozen or type(layer) is nn.GroupNorm)
        if (in_place or isinstance(layer, BatchNorm)) and x.dim() == 4 and dispatch.fuses(x, layer):
            from swin_mm.ops.cpu import fused_norm  # loads numba

            normalise = fused_norm.normalise_in_place if in_place else fused_norm.normalise
            x = normalise(layer, x.permute(0, 2, 3, 1), self._has_relu).permute(0, 3, 1, 2)
            if self._has_relu:
                return x
        elif isinstance(layer, BatchNorm) and layer.track_running_stats:
            x = batch_norm(layer, x)
        elif layer is not None:
            x = layer(x)
        return self._activate(x)

    def _activate(self, x: Tensor) -> Tensor:
        if not self.with_activation:
            return x
        return x.relu_() if self._has_relu else self.activate(x)

    def __reduce__(self) -> tuple:
        return _new_block, (type(self).__bases__[1],), self.__getstate__()


@cache
def _fused_class(stock: type) -> type:
    return type(stock.__name__, (FusedBlock, stock), {})


def _new_block(stock: type) -> Any:
    """Lets pickle rebuild a block, whose class has no importable name."""
    return object.__new__(_fused_class(stock))


def transpose_weights(module: nn.Module) -> None:
    """Lay the 3×3 weights of a model that only predicts out in memory as our kernels read them."""
    for layer in module.modules():
        if type(layer) is Conv2d and is_3x3(layer) and dispatch.own_matmul(layer.weight):
            layer.weight.data = transposed(layer.weight.data.flatten(1)).T.view_as(layer.weight)


def accelerate[Module: nn.Module](module: Module) -> Module:
    """Turn every `nn.Conv2d` in `module` into ours and fuse mmcv's ConvModules, in place."""
    for layer in module.modules():
        if type(layer) is nn.Conv2d:
            layer.__class__ = Conv2d
    block: Any
    for block in module.modules():
        if (
            type(block).__module__ == "mmcv.cnn.bricks.conv_module"
            and type(block.conv) is Conv2d
            and block.order == ("conv", "norm", "act")
            and not block.with_explicit_padding
        ):
            block.__class__ = _fused_class(block.__class__)
    return module
