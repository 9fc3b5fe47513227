"""The one place that decides where a fast path is used.

Costs are multiply-adds per pair of input and output channels, so they compare across methods.
"""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from swin_mm.log import warn
from swin_mm.ops.cpu.host import shares_threads
from swin_mm.ops.precision import compute_dtype

LANES = 64  # channels that the CPU kernels handle at a time: eight AVX2 registers
TOKEN_LANES = 32  # the same for the backbones' kernels; also a head's width
MAX_THREADS = 32  # beyond it, a strip no longer gives every thread a matrix product
TRITON_DTYPES = torch.float32, torch.bfloat16, torch.float16

_STRIP = 1 << 20  # elements of a strip's widest tensor: it stays in a CPU's last-level cache
_OWN_ROWS = 512  # with fewer, a thread spends its time on reading all of the weights
_TRANSFORM_COST = 40  # of moving one value into or out of Winograd's domain, in multiply-adds
_WEIGHT_COST = 50  # of transforming and streaming the weights, in tiles
_BAND_COST = 40  # of one value of a banded product, in multiply-adds
_TF32_GAIN = 8  # over a GPU's float32 matmul
_CPU_CALLS, _GPU_CALLS = 1e7, 1e10  # multiply-adds that fit in the time of ten operator calls
_LAYERS = nn.Linear, nn.LayerNorm, nn.Conv2d, nn.GroupNorm, _BatchNorm, nn.SyncBatchNorm


def exporting() -> bool:
    """Whether `torch.export` or `torch.compile` is recording. They must see torch's operators."""
    return torch.compiler.is_compiling()


def plain_cpu(x: Tensor) -> bool:
    """Whether `x` is computed eagerly on a CPU in full precision."""
    return not exporting() and x.is_cpu and x.dtype in (torch.float32, torch.float64)


@cache
def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 itself. Emulating it takes ten times as long."""
    features = torch.cpu.get_capabilities()
    return _has_avx512() and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"  # obeys ATEN_CPU_CAPABILITY


@cache
def _mkl_is_slow() -> bool:
    return _has_avx512() and bool(torch.cpu.get_capabilities().get("sse4a"))  # only AMD has it


def own_matmul(*matrices: Tensor) -> bool:
    """Whether our matmul kernel takes these, in place of torch's."""
    if exporting() or not _mkl_is_slow() or not uses_kernels(matrices[0]):
        return False
    return all(x.dtype == torch.float32 and x.is_cpu and x.numel() for x in matrices)


def rounds(x: Tensor) -> bool:
    """Whether autocast asks for bfloat16 operands in `x`'s matmuls, and they would be faster."""
    asked = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return asked and x.dtype == torch.float32 and has_bfloat16()


def like_input(out: Tensor, x: Tensor) -> Tensor:
    """Undo autocast's type on a CPU, where our kernels keep all but matmul operands in float32."""
    return out.to(x.dtype) if plain_cpu(x) else out


def uses_kernels(x: Tensor, *channels: int) -> bool:
    """Whether our CPU kernels can work on `x` and on maps with these numbers of channels."""
    return (
        plain_cpu(x)
        and x.numel() > 0
        and all(count % LANES == 0 for count in channels)
        and torch.get_num_threads() <= MAX_THREADS
    )


@cache
def triton_obstacle(device: torch.device) -> str | None:
    """What our Triton kernels need and `device` lacks, if anything."""
    if find_spec("triton") is None:
        return "Triton, which is not installed (`pip install triton`)"
    from swin_mm.ops.triton import obstacle

    return obstacle(device)


@cache
def _has_triton(device: torch.device) -> bool:
    if obstacle := triton_obstacle(device):
        warn(f"running on torch's slower operators, as our GPU kernels need {obstacle}")
    return not obstacle


def uses_triton(x: Tensor) -> bool:
    """Whether our Triton kernels work on `x`. No GPU has run them, so they must be asked for."""
    eager = x.is_cuda and not exporting() and os.environ.get("SWIN_MM_TRITON") == "1"
    return eager and x.dtype in TRITON_DTYPES and x.numel() > 0 and _has_triton(x.device)


def triton_normalises(x: Tensor, norm: Any) -> bool:
    """Whether our Triton kernel can stand in for the layer `norm`."""
    plain = isinstance(norm, nn.LayerNorm) and norm.bias is not None
    return plain and uses_triton(x) and is_stock(norm) and norm.normalized_shape == x.shape[-1:]


def convolves_in_tf32(x: Tensor) -> bool:
    """Whether `x` is float32 on a GPU, where convolutions default to TF32 and matmuls do not."""
    return x.is_cuda and compute_dtype(x) == torch.float32


def has_tensor_cores(x: Tensor) -> bool:
    """Whether `x` is in half precision on a GPU, where even a sparse matmul is best done whole."""
    return x.is_cuda and x.element_size() == 2 and not exporting()


def is_stock(layer: Any) -> bool:
    """Whether a layer is just its parameters: no hook, adapter or subclass adds to it."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return not hooked and any(type(layer).forward is kind.forward for kind in _LAYERS)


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


def rounds_tiles(x: Tensor, side: int) -> bool:
    """`rounds` in Winograd's domain. A 4×4 tile is off by about 1%, and a 6×6 one by 3%."""
    return side <= 4 and rounds(x)


def _conv_costs(x: Tensor, size: tuple[int, ...], out_channels: int) -> dict[int, float]:
    """The cost of a 3×3 convolution of `x` at `size` by Winograd tile side; 0 is the direct one."""
    (batch, in_channels), (height, width) = x.shape[:2], size
    costs = {0: (4.5 if rounds(x) else 9.0) * batch * height * width}
    if uses_kernels(x, in_channels, out_channels):
        transforms = _TRANSFORM_COST * (1 / in_channels + 1 / out_channels)
        # Rounding grows 2.6× with each step, so only RoIs, which it fits exactly, get 7.
        for side in range(2, 8 if size in ((7, 7), (14, 14)) else 7):
            tiles = batch * -(-height // side) * -(-width // side)
            per_tile = (0.6 if rounds_tiles(x, side) else 1.1) + transforms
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
        resampling = 3 * (across * columns + down * rows) * _TF32_GAIN ** convolves_in_tf32(x)
    cost = batch * ((4.5 if rounds(x) else 9) * rows * columns + resampling / in_channels)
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


def strip_tiles(x: Tensor, side: int) -> int:
    """Winograd tiles at a time. Fewer starve the matmuls, above all ours; more leave the cache."""
    return 40_000 // (side + 2) ** 2 if own_matmul(x) else 320


def strip_threads(rows: int) -> int:
    """How many threads take strips of their own. With too few rows, they share each strip."""
    threads = torch.get_num_threads()
    return threads if shares_threads() and rows >= _OWN_ROWS * threads else 1
