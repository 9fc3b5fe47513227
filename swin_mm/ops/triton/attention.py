# ruff: noqa: ANN001, ANN202 (Triton reads annotations as its own types)
# mypy: allow-untyped-defs
"""Window attention, forward and backward.

A program owns one head and one tile of the score matrix, and walks over many windows, so that
its tile of the bias, and of the bias gradient, stays in registers. There are no atomics:
results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_mm.ops.triton import INTERPRETED, launch, programs

_SIZES = ["tokens", "windows", "masked"]

# The operator's arguments: qkv, pad, bias, index, groups, scale and penalty.
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, float, float]


@triton.jit
def _dot(a, b, PRECISION: tl.constexpr):
    a = a.to(b.dtype)
    if INTERPRETED:  # the interpreter would multiply bfloat16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision=PRECISION)


@triton.jit
def _slots(index, groups, window, slot, tokens, masked, SLOTS: tl.constexpr):
    """Each slot's token and group. Slots beyond the window's end count as pads."""
    place, inside = window * SLOTS + slot, slot < SLOTS
    token = tl.where(inside, tl.load(index + place, inside, 0), tokens)
    return token, tl.load(groups + place, tl.where(masked != 0, inside, False), 0)


@triton.jit
def _bias_tile(bias, row, column, SLOTS: tl.constexpr):
    """A tile of this head's bias, which also hides the slots beyond the window's end."""
    source = bias + (tl.program_id(0) * SLOTS + row[:, None]) * SLOTS + column[None, :]
    return tl.load(source, (row[:, None] < SLOTS) & (column[None, :] < SLOTS), -float("inf"))


@triton.jit
def _rows(base, token, tokens, part, parts, feature, DEPTH: tl.constexpr):
    """Pointers to this head's features in (tokens, parts, heads, depth), and which are no pad."""
    head = (token[:, None] * parts + part) * tl.num_programs(0) + tl.program_id(0)
    exists = (token[:, None] < tokens) & (feature[None, :] < DEPTH)
    return base + head * DEPTH + feature[None, :], exists


@triton.jit
def _gather(qkv, pad, token, tokens, part, feature, DEPTH: tl.constexpr):
    """(tile, features) of this program's head: queries, keys or values for `part` 0, 1 or 2."""
    source, _ = _rows(qkv, token, tokens, part, 3, feature, DEPTH)
    start = (part * tl.num_programs(0) + tl.program_id(0)) * DEPTH
    source = tl.where(token[:, None] < tokens, source, pad + start + feature[None, :])
    return tl.load(source, feature[None, :] < DEPTH, 0.0)


@triton.jit
def _scores(q, k, bias, query_group, key_group, scale, penalty, PRECISION: tl.constexpr):
    scores = _dot(q, tl.trans(k), PRECISION) * scale + bias
    return tl.where(query_group[:, None] == key_group[None, :], scores, scores + penalty)


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    qkv, pad, bias, index, groups, out, log_sums,
    tokens: tl.int64, windows: tl.int64, masked, scale, penalty,
    SLOTS: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
    FEATURES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Grid: (head, tile of queries, worker)."""
    head, heads = tl.program_id(0), tl.num_programs(0)
    row, feature = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, FEATURES)
    if TILES == 1:
        tile_bias = _bias_tile(bias, row, row, SLOTS)

    for step in range(tl.program_id(2), windows, tl.num_programs(2)):
        window = tl.cast(step, tl.int64)
        query, query_group = _slots(index, groups, window, row, tokens, masked, SLOTS)
        q = _gather(qkv, pad, query, tokens, 0, feature, DEPTH)
        # A running softmax. These starting values vanish at a row's first visible key, and
        # until then keep 0 / 0 and inf - inf away.
        peak = tl.full((TILE,), -1e30, tl.float32)
        total = tl.full((TILE,), 1.0, tl.float32)
        attended = tl.zeros((TILE, FEATURES), tl.float32)
        for tile in range(TILES):
            if TILES == 1:
                key, key_group = query, query_group
            else:
                column = tile * TILE + tl.arange(0, TILE)
                key, key_group = _slots(index, groups, window, column, tokens, masked, SLOTS)
                tile_bias = _bias_tile(bias, row, column, SLOTS)
            k = _gather(qkv, pad, key, tokens, 1, feature, DEPTH)
            v = _gather(qkv, pad, key, tokens, 2, feature, DEPTH)
            scores = _scores(q, k, tile_bias, query_group, key_group, scale, penalty, PRECISION)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            attended = attended * decay[:, None] + _dot(weights, v, PRECISION)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)

        target, is_token = _rows(out, query, tokens, 0, 1, feature, DEPTH)
        tl.store(target, attended * (1 / total)[:, None], is_token)
        place = (window * heads + head) * SLOTS + row
        tl.store(log_sums + place, peak + tl.log(total), row < SLOTS)


@triton.jit
def _scatter(grad_qkv, share, grad, token, tokens, part, feature, DEPTH: tl.constexpr):
    """Write the tokens' rows of `grad` to (shares, tokens, 3 * channels); sum the pads' rows."""
    start = tl.cast(share, tl.int64) * tokens
    target, is_token = _rows(grad_qkv, start + token, start + tokens, part, 3, feature, DEPTH)
    tl.store(target, grad, is_token)
    return tl.sum(tl.where(token[:, None] < tokens, 0.0, grad), 0)


@triton.jit(do_not_specialize=_SIZES)
def _backward(
    qkv, pad, bias, index, groups, out, log_sums, grad_out, grad_qkv, grad_pad, grad_bias,
    tokens: tl.int64, windows: tl.int64, masked, scale, penalty,
    SLOTS: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
    FEATURES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Grid: (head, tile of queries and of keys, worker). Writes shares of the three gradients."""
    head, heads, worker = tl.program_id(0), tl.num_programs(0), tl.program_id(2).to(tl.int64)
    row_tile, column_tile = tl.program_id(1) // TILES, tl.program_id(1) % TILES
    row, column = row_tile * TILE + tl.arange(0, TILE), column_tile * TILE + tl.arange(0, TILE)
    feature = tl.arange(0, FEATURES)
    tile_bias = _bias_tile(bias, row, column, SLOTS)
    bias_sum = tl.zeros((TILE, TILE), tl.float32)
    key_sum, value_sum = tl.zeros((FEATURES,), tl.float32), tl.zeros((FEATURES,), tl.float32)

    for step in range(tl.program_id(2), windows, tl.num_programs(2)):
        window = tl.cast(step, tl.int64)
        query, query_group = _slots(index, groups, window, row, tokens, masked, SLOTS)
        if TILES == 1:
            key, key_group = query, query_group
        else:
            key, key_group = _slots(index, groups, window, column, tokens, masked, SLOTS)
        q = _gather(qkv, pad, query, tokens, 0, feature, DEPTH)
        k = _gather(qkv, pad, key, tokens, 1, feature, DEPTH)
        v = _gather(qkv, pad, key, tokens, 2, feature, DEPTH)
        source, is_token = _rows(grad_out, query, tokens, 0, 1, feature, DEPTH)
        grad = tl.load(source, is_token, 0.0)
        log_sum = tl.load(log_sums + (window * heads + head) * SLOTS + row, row < SLOTS, 0.0)

        scores = _scores(q, k, tile_bias, query_group, key_group, scale, penalty, PRECISION)
        weights = tl.exp(scores - log_sum[:, None])
        grad_v = _dot(tl.trans(weights.to(v.dtype)), grad, PRECISION)
        value_sum += _scatter(grad_qkv, row_tile, grad_v, key, tokens, 2, feature, DEPTH)

        grad_weights = _dot(grad, tl.trans(v), PRECISION)
        if TILES == 1:
            mean = tl.sum(weights * grad_weights, 1)
        else:  # the same sum, over keys that this tile does not see
            source, is_token = _rows(out, query, tokens, 0, 1, feature, DEPTH)
            mean = tl.sum(tl.load(source, is_token, 0.0).to(tl.float32) * grad.to(tl.float32), 1)
        grad_scores = weights * (grad_weights - mean[:, None])
        bias_sum += grad_scores

        grad_products = (grad_scores * scale).to(q.dtype)
        grad_q = _dot(grad_products, k, PRECISION)
        _scatter(grad_qkv, column_tile, grad_q, query, tokens, 0, feature, DEPTH)
        grad_k = _dot(tl.trans(grad_products), q, PRECISION)
        key_sum += _scatter(grad_qkv, row_tile, grad_k, key, tokens, 1, feature, DEPTH)

    bias_row = (worker * heads + head) * TILES * TILE + row
    tl.store(grad_bias + bias_row[:, None] * (TILES * TILE) + column[None, :], bias_sum)
    share = worker * TILES * TILES + tl.program_id(1)
    target = grad_pad + (share * 3 * heads + head) * DEPTH + feature
    tl.store(target, 0.0, feature < DEPTH)  # a pad's own output is dropped
    tl.store(target + heads * DEPTH, key_sum, feature < DEPTH)
    tl.store(target + 2 * heads * DEPTH, value_sum, feature < DEPTH)


def _settings(qkv: Tensor, bias: Tensor) -> dict[str, Any]:
    """The compile-time constants. Tiles are sized to fit the registers, not tuned by timing."""
    heads, slots, _ = bias.shape
    depth, single = qkv.shape[1] // (3 * heads), qkv.dtype == torch.float32
    features = max(16, triton.next_power_of_2(depth))
    tile = min(32 if single or features > 32 else 64, max(16, triton.next_power_of_2(slots)))
    tf32 = single and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return dict(
        SLOTS=slots,
        DEPTH=depth,
        TILE=tile,
        TILES=triton.cdiv(slots, tile),
        FEATURES=features,
        PRECISION="tf32" if tf32 else "ieee",
        num_warps=4,
        num_stages=1,
    )


def _grid(inputs: Inputs, tiles: int) -> tuple[int, int, int]:
    _, _, bias, index, *_ = inputs
    workers = max(1, programs(bias.device) // (len(bias) * tiles))
    return len(bias), tiles, min(workers, len(index))


def _launch(kernel: Any, grid: tuple, inputs: Inputs, *rest: Tensor, **settings: Any) -> None:
    qkv, pad, bias, index, groups, scale, penalty = inputs
    if not len(qkv):
        return
    # Whether Shuffle has a mask depends on the size, so None must not select another kernel.
    masked = int(groups is not None)
    groups = index.view(torch.uint8) if groups is None else groups
    tensors = (tensor.contiguous() for tensor in (qkv, pad, bias, index, groups, *rest))
    launch(kernel, grid, *tensors, len(qkv), len(index), masked, scale, penalty, **settings)


def forward(inputs: Inputs, out: Tensor, log_sums: Tensor) -> None:
    """Fill `out` and `log_sums`."""
    qkv, _, bias, *_ = inputs
    settings = _settings(qkv, bias)
    _launch(_forward, _grid(inputs, settings["TILES"]), inputs, out, log_sums, **settings)


def backward(
    inputs: Inputs, out: Tensor, log_sums: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `qkv`, `pad` and `bias`."""
    qkv, pad, bias, *_ = inputs
    settings = _settings(qkv, bias)
    (heads, slots, _), tiles = bias.shape, settings["TILES"]
    grid, side = _grid(inputs, tiles**2), tiles * settings["TILE"]
    # Programs that add to the same gradient each write a share of it.
    grad_qkv = qkv.new_empty(tiles, *qkv.shape)
    grad_pad = bias.new_empty(grid[2] * tiles**2, len(pad))
    grad_bias = bias.new_empty(grid[2], heads, side, side)
    _launch(_backward, grid, inputs, out, log_sums, grad, grad_qkv, grad_pad, grad_bias, **settings)
    grad_qkv = grad_qkv[0] if tiles == 1 else grad_qkv.sum(0, dtype=qkv.dtype)
    return grad_qkv, grad_pad.sum(0).to(pad.dtype), grad_bias[..., :slots, :slots].sum(0)
