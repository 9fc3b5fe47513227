"""The one place that decides where a fast path is used.

Costs are multiply-adds per pair of input and output channels, so they compare across methods.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from swin_mm.ops.host import shares_threads

LANES = 64  # channels that the CPU kernels handle at a time: eight AVX2 registers
TOKEN_LANES = 32  # the same for the backbones' kernels; also a head's width
MAX_THREADS = 32  # beyond it, a strip no longer gives every thread a matrix product

_STRIP = 1 << 20  # elements of a strip's widest tensor: it stays in a CPU's last-level cache
_OWN_ROWS = 512  # with fewer, a thread spends its time on reading all of the weights
_SPARSE_ROWS = 384  # for each thread
_TRANSFORM_COST = 40  # of moving one value into or out of Winograd's domain, in multiply-adds
_WEIGHT_COST = 50  # of transforming and streaming the weights, in tiles
_BAND_COST = 40  # of one value of a banded product, in multiply-adds
_CPU_CALLS, _GPU_CALLS = 1e7, 1e10  # multiply-adds that fit in the time of ten operator calls


def exporting() -> bool:
    """Whether `torch.export` or `torch.compile` is recording, which must see torch's own operators."""
    return torch.compiler.is_compiling()


def plain_cpu(x: Tensor) -> bool:
    """Whether `x` is computed eagerly on a CPU in full precision."""
    return (
        not exporting()
        and x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
    )


def uses_kernels(x: Tensor, *channels: int) -> bool:
    """Whether our CPU kernels can work on `x` and on maps with these numbers of channels."""
    return (
        plain_cpu(x)
        and x.numel() > 0
        and all(count % LANES == 0 for count in channels)
        and torch.get_num_threads() <= (MAX_THREADS if shares_threads() else 2)
    )


def is_stock(layer: Any) -> bool:
    """Whether a layer is just its parameters: no hook, adapter or subclass adds to it."""
    kinds = nn.Linear, nn.Conv2d, nn.LayerNorm, _BatchNorm, nn.SyncBatchNorm
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return not hooked and any(type(layer).forward is kind.forward for kind in kinds)


def fuses(x: Tensor, *layers: Any) -> bool:
    """Whether our CPU kernels can stand in for `layers`, the first of them a norm of `x`."""
    if not (uses_kernels(x) and x.dtype == torch.float32 and all(map(is_stock, layers))):
        return False
    norm = layers[0]
    if norm.bias is None:
        return False
    if isinstance(norm, _BatchNorm):
        shared = norm.training and isinstance(norm, nn.SyncBatchNorm)
        if shared or not norm.track_running_stats or norm.momentum is None:
            return False
    return all(one.weight.dtype == x.dtype and len(one.weight) % TOKEN_LANES == 0 for one in layers)


def _conv_costs(x: Tensor, size: tuple[int, ...], out_channels: int) -> dict[int, float]:
    """The cost of a 3×3 convolution of `x` at `size` by Winograd tile side; 0 is the direct one."""
    (batch, in_channels), (height, width) = x.shape[:2], size
    costs = {0: 9.0 * batch * height * width}
    if uses_kernels(x, in_channels, out_channels):
        per_tile = 1.1 + _TRANSFORM_COST * (1 / in_channels + 1 / out_channels)
        # Rounding grows 2.6× with each step, so only RoIs, which it fits exactly, get 7.
        for side in range(2, 8 if size in ((7, 7), (14, 14)) else 7):
            tiles = batch * -(-height // side) * -(-width // side)
            costs[side] = (side + 2) ** 2 * (tiles * per_tile + _WEIGHT_COST)
    return costs


def winograd_tile(x: Tensor, out_channels: int) -> int:
    """The side of the output tile that convolves `x` fastest, or 0 where torch's own is faster."""
    if not plain_cpu(x):
        return 0
    costs = _conv_costs(x, tuple(x.shape[2:]), out_channels)
    return min(costs, key=costs.__getitem__)


def convolves_first(x: Tensor, size: tuple[int, ...], out_channels: int) -> bool:
    """Whether convolving `x` before upsampling it to `size` beats doing so afterwards."""
    if exporting():
        return False
    (batch, in_channels, rows, columns), (height, width) = x.shape, size
    across, down = 3 * rows * width, height * width  # the values of the two resampling products
    if uses_kernels(x, out_channels):
        resampling = _BAND_COST * (9 * rows * columns + across + down)
    else:
        resampling = 3 * (across * columns + down * rows)
    cost = batch * (9 * rows * columns + resampling / in_channels)
    cost += (_CPU_CALLS if x.device.type == "cpu" else _GPU_CALLS) / (in_channels * out_channels)
    return cost < min(_conv_costs(x, tuple(size), out_channels).values())


def folds_norm(x: Tensor, weight: Tensor) -> bool:
    """Whether scaling the weights is less work than normalising the output."""
    return plain_cpu(x) and x.numel() // x.shape[1] > weight[0].numel()


def strip_elements(x: Tensor) -> int:
    """How many values a strip of full-size logits holds: a CPU's cache, or enough to fill a GPU."""
    return _STRIP if x.device.type == "cpu" else 1 << 26


def strip_rows(like: Tensor, width: int) -> int | None:
    """How many rows of `width` elements to process at a time; None for all of them."""
    if not like.is_cpu or exporting():
        return None
    return max(1, _STRIP * torch.get_num_threads() // width)


def prunes_classes(logits: Tensor, size: tuple[int, int]) -> bool:
    """Whether finding the classes that can win costs less than resizing them all to `size`."""
    classes, rows, columns = logits.shape[-3:]
    return plain_cpu(logits) and classes > 16 and size[0] * size[1] > 64 * rows * columns


def seeks_zeros(rows: int, channels: int) -> bool:
    """Whether an MLP with ReLU is large enough for skipping zeros to repay transposing a weight."""
    large = channels >= 96 and rows >= _SPARSE_ROWS * torch.get_num_threads()
    return large and torch.backends.cpu.get_cpu_capability() == "AVX2"


def skips_zeros(x: Tensor) -> bool:
    """Whether a sample of a matrix's rows has enough zeros for the sparse product to win."""
    sample = x.numpy()[:: len(x) // 16 | 1]
    return bool((sample != 0).mean() < 0.7)


def strip_threads(rows: int) -> int:
    """How many threads take strips of their own. With too few rows, they share each strip."""
    threads = torch.get_num_threads()
    return threads if shares_threads() and rows >= _OWN_ROWS * threads else 1
