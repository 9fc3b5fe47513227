"""Convolution layers that keep torch's parameters and results, and pick the fastest method."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_mm.ops import dispatch
from swin_mm.ops.norm import batch_norm

BatchNorm = nn.modules.batchnorm._BatchNorm


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """A 3×3 convolution with one pixel of zero padding, then ReLU if asked."""
    # What does not fit goes to torch, which says why.
    fits = dispatch.plain_cpu(x) and x.dim() == 4 and weight.shape[1:] == (x.shape[1], 3, 3)
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    if fits and weight.dtype == x.dtype and (side := dispatch.winograd_tile(x, len(weight))):
        from swin_mm.ops import winograd  # loads numba

        return winograd.convolve(x, weight, bias, side, relu)
    out = F.conv2d(x, weight, bias, padding=1)
    return out.relu_() if relu else out


def is_3x3(conv: nn.Conv2d) -> bool:
    """Whether `conv` computes `conv3x3`."""
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation
    dense = conv.groups == 1 and conv.padding_mode == "zeros"
    return dense and geometry == ((3, 3), (1, 1), (1, 1), (1, 1))


class Conv2d(nn.Conv2d):
    """`nn.Conv2d`, by Winograd's method where that wins. Its output is then channels-last."""

    def _conv_forward(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False
    ) -> Tensor:
        if is_3x3(self):
            return conv3x3(input, weight, bias, relu)
        out = super()._conv_forward(input, weight, bias)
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
        relu = self.with_activation and type(self.activate) is nn.ReLU
        out = self.conv._conv_forward(x, weight, bias, relu)
        return out if relu else self._activate(out)

    def finish(self, x: Tensor) -> Tensor:
        """Normalise and activate the convolution's output, which may be overwritten."""
        layer = self.norm
        if self._frozen and dispatch.plain_cpu(x) and not torch.is_grad_enabled():
            scale, shift = self._scale_and_shift()
            torch.addcmul(shift.view(-1, 1, 1), x, scale.view(-1, 1, 1), out=x)
        elif isinstance(layer, BatchNorm) and layer.track_running_stats:
            x = batch_norm(layer, x)
        elif layer is not None:
            x = layer(x)
        return self._activate(x)

    def _activate(self, x: Tensor) -> Tensor:
        if not self.with_activation:
            return x
        return x.relu_() if type(self.activate) is nn.ReLU else self.activate(x)

    def __reduce__(self) -> tuple:
        return _new_block, (type(self).__bases__[1],), self.__getstate__()


@cache
def _fused_class(stock: type) -> type:
    return type(stock.__name__, (FusedBlock, stock), {})


def _new_block(stock: type) -> Any:
    """Lets pickle rebuild a block, whose class has no importable name."""
    return object.__new__(_fused_class(stock))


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
