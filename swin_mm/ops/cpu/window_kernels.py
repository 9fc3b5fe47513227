"""CPU kernels on float32 windows: attention with heads of LANES channels, depthwise convolution.

No two items write the same place, so results do not depend on the thread count. The inner loops
fill five vectors at a time, as many as AVX2's registers hold, so buffers have four spare rows.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from swin_mm.ops.cpu import simd
from swin_mm.ops.cpu.simd import exp, if_less, inline, item, kernel, prefetch, store, vectors_of
from swin_mm.ops.dispatch import TOKEN_LANES as LANES

TILE = 20  # the side of a convolution's tile: with its border, it stays in the second-level cache
_WIDTH = 2 * simd.REGISTER  # of the inner loops' vectors
load, zeros = vectors_of(_WIDTH)
load_head, head_zeros = vectors_of(LANES)


@inline
def _store_five(out: ndarray, row: int, column: int, vectors: tuple) -> None:
    for i in range(5):
        store(out, (row + i, column), vectors[i])


@inline
def _product(a: ndarray, b: ndarray, out: ndarray, inner: int, ahead: tuple) -> None:
    """out[:slots] = a[:slots, :inner] @ b[:inner].

    Meanwhile it fetches what a later step needs: `ahead` is an array, each slot's row of it, and
    the range of columns at which a head starts.
    """
    x, rows, columns = ahead
    for c in range(0, b.shape[1], _WIDTH):
        for i in range(0, len(rows), 5):
            for slot in range(i, min(i + 5, len(rows)) if c < LANES else i):
                for column in columns:
                    for line in range(0, _WIDTH, 16):
                        prefetch(x, (item(rows, (slot,)), column + c + line))
            s0 = s1 = s2 = s3 = s4 = zeros(b)
            for k in range(inner):
                row = load(b, (k, c))
                s0 += item(a, (i, k)) * row
                s1 += item(a, (i + 1, k)) * row
                s2 += item(a, (i + 2, k)) * row
                s3 += item(a, (i + 3, k)) * row
                s4 += item(a, (i + 4, k)) * row
            _store_five(out, i, c, (s0, s1, s2, s3, s4))


@inline
def _read(x: ndarray, rows: ndarray, column: int, bias: Any, scale: float, out: ndarray) -> None:
    """out[slot] = (one head of the slot's row of x, or zero for a pad, + bias) * scale."""
    for slot in range(len(rows)):
        value = load_head(x, (rows[slot], column)) if rows[slot] >= 0 else head_zeros(x)
        store(out, (slot, 0), (value + bias) * scale)


@inline
def _write(x: ndarray, rows: ndarray, column: int, scale: float, values: ndarray) -> Any:
    """The reverse of `_read`; returns the sum of all slots, pads included."""
    total = head_zeros(x)
    for slot in range(len(rows)):
        value = load_head(values, (slot, 0)) * scale
        total += value
        if rows[slot] >= 0:
            store(x, (rows[slot], column), value)
    return total


@inline
def _pair_up(
    keys: ndarray, queries: ndarray, queries_t: ndarray, out: ndarray, ahead: tuple
) -> None:
    """out[key, query] = keys[key] · queries[query]."""
    for slot in range(0, len(ahead[1]), 16):
        for c in range(0, LANES, 16):
            simd.transpose(queries, (slot, c), LANES, queries_t, (c, slot), queries_t.shape[1])
    _product(keys, queries_t, out, LANES, ahead)


@inline
def _softmax(scores: ndarray, bias: ndarray, groups: ndarray, penalty: float) -> None:
    """Turn scores (keys, queries) into weights: queries lie along the lanes, and never mix."""
    for c in range(0, scores.shape[1], _WIDTH):
        own, top, total = load(groups, (c,)), zeros(scores) - np.inf, zeros(scores)
        for key in range(len(bias)):
            apart = own - groups[key]
            score = load(scores, (key, c)) + load(bias, (key, c))
            score += if_less(0, apart * apart, penalty, 0)
            store(scores, (key, c), score)
            top = if_less(top, score, score, top)
        for key in range(len(bias)):
            weight = exp(load(scores, (key, c)) - top)
            store(scores, (key, c), weight)
            total += weight
        total = 1 / total
        for key in range(len(bias)):
            store(scores, (key, c), load(scores, (key, c)) * total)


@inline
def _softmax_backward(weights: ndarray, grad: ndarray, sums: ndarray) -> None:
    """Turn the weights' gradient into the scores', and add it to `sums`."""
    for c in range(0, grad.shape[1], _WIDTH):
        mean = zeros(grad)
        for key in range(len(sums)):
            mean += load(weights, (key, c)) * load(grad, (key, c))
        for key in range(len(sums)):
            g = load(weights, (key, c)) * (load(grad, (key, c)) - mean)
            store(grad, (key, c), g)
            store(sums, (key, c), load(sums, (key, c)) + g)


@kernel
def attend(
    start: int,
    stop: int,
    parts: int,
    qkv: ndarray,
    qkv_bias: ndarray,
    out: ndarray,
    rows: ndarray,
    groups: ndarray,
    penalty: float,
    bias: ndarray,
    scale: float,
    grad_out: ndarray,
    grad_qkv: ndarray,
    qkv_sums: ndarray,
    bias_sums: ndarray,
) -> None:
    """Attend on `qkv + qkv_bias`, for items (part of the windows, head).

    `rows` (windows, slots) has each slot's row of `qkv` and `out`, or a negative number for a pad.
    `groups` (windows, width) and `bias` (heads, keys, width) pad the queries to whole vectors.
    Unless `grad_out` is empty, it also writes `grad_qkv`, and adds the gradients of the two biases
    to their sums, which have a first axis of parts.
    """
    (heads, slots, width), channels = bias.shape, out.shape[1]
    work = np.zeros((5, width + 4, LANES), np.float32)
    q, k, v, g, result = work[0], work[1], work[2], work[3], work[4]
    square = np.zeros((3, width + 4, width), np.float32)
    queries_t, weights, grad = square[0], square[1], square[2]
    for part in range(start // heads, -(-stop // heads)):
        for window in range(len(rows) * part // parts, len(rows) * (part + 1) // parts):
            for head in range(max(start - part * heads, 0), min(stop - part * heads, heads)):
                places, column = rows[window], head * LANES
                _read(qkv, places, column, load_head(qkv_bias, (column,)), scale, q)
                for c, vectors in ((channels + column, k), (2 * channels + column, v)):
                    _read(qkv, places, c, load_head(qkv_bias, (c,)), 1.0, vectors)
                own = range(column, column + 1)
                _pair_up(k, q, queries_t, weights, (out, places, own))
                _softmax(weights, bias[head], groups[window], penalty)
                following = rows[min(window + (head + 1) // heads, len(rows) - 1)]
                thirds = range((column + LANES) % channels, 3 * channels, channels)
                next_qkv = qkv, following, thirds
                ahead = (grad_out, places, own) if len(grad_out) else next_qkv
                _product(weights.T, v, result, slots, ahead)
                _write(out, places, column, 1.0, result)
                if not len(grad_out):
                    continue

                _read(grad_out, places, column, head_zeros(g), 1.0, g)
                _pair_up(v, g, queries_t, grad, next_qkv)
                _softmax_backward(weights, grad, bias_sums[part, head])
                for j in range(3):
                    c = j * channels + column
                    ahead = grad_qkv, places, range(c, c + 1)
                    if j == 0:
                        _product(grad.T, k, result, slots, ahead)
                    else:
                        _product(square[3 - j], q if j == 1 else g, result, slots, ahead)
                    total = _write(grad_qkv, places, c, 1.0 if j else scale, result)
                    store(qkv_sums, (part, c), load_head(qkv_sums, (part, c)) + total)


@inline
def _correlate(
    tile: ndarray, places: ndarray, count: int, offsets: ndarray, factors: ndarray, out: ndarray
) -> None:
    """out[i] = the sum over j of factors[j] * tile[places[i] + offsets[j]], for i < count."""
    for i in range(0, count, 5):
        p0, p1, p2, p3, p4 = places[i], places[i + 1], places[i + 2], places[i + 3], places[i + 4]
        for c in range(0, LANES, _WIDTH):
            s0 = s1 = s2 = s3 = s4 = zeros(tile)
            for j in range(len(offsets)):
                factor, offset = load(factors, (j, c)), item(offsets, (j,)) + c
                s0 += factor * load(tile, (p0 + offset,))
                s1 += factor * load(tile, (p1 + offset,))
                s2 += factor * load(tile, (p2 + offset,))
                s3 += factor * load(tile, (p3 + offset,))
                s4 += factor * load(tile, (p4 + offset,))
            _store_five(out, i, c, (s0, s1, s2, s3, s4))


@kernel
def depthwise(
    start: int,
    stop: int,
    x: ndarray,
    affine: ndarray,
    weight: ndarray,
    side: int,
    bias: ndarray,
    out: ndarray,
    grad: ndarray,
    sums: ndarray,
) -> None:
    """out = x + bias + weight ⋆ affine(x), zero-padded, for items (band of TILE rows, LANES).

    Maps are (N, H, W, C), and weight is (C / LANES, side², LANES). Given a `grad` that is not
    empty, out = weight ⋆ grad, and `sums` (bands, C / LANES, side², LANES) gains affine(x) ⋆ grad:
    with flipped weights, those are the gradients of affine(x) and of the flipped weights.
    """
    (_, height, width, _), blocks, backward = x.shape, len(weight), len(grad) > 0
    bands, border, span = -(-height // TILE), side // 2, TILE + side - 1
    work = np.zeros((2, span * span + 4, LANES), np.float32)
    tile, result, inputs = np.zeros(span * span * LANES, np.float32), work[0], work[1]
    indices = np.zeros((2, span * span + 4), np.int64)
    taps, places, count = indices[0], indices[1], side * side
    for tap in range(count):
        taps[tap] = (tap // side * span + tap % side) * LANES
    for i in range(start, stop):
        band, block = i // blocks, i % blocks
        n, top, c = band // bands, band % bands * TILE, block * LANES
        centre, scale, shift = (
            load_head(affine, (0, c)),
            load_head(affine, (1, c)),
            load_head(affine, (2, c)),
        )
        for left in range(0, width, TILE):
            rows, columns = min(TILE, height - top), min(TILE, width - left)
            for row in range(rows + side - 1):
                for column in range(columns + side - 1):
                    at, value = (n, top + row - border, left + column - border, c), head_zeros(x)
                    if 0 <= at[1] < height and 0 <= at[2] < width:
                        value = (
                            load_head(grad, at)
                            if backward
                            else (load_head(x, at) - centre) * scale + shift
                        )
                    store(tile, ((row * span + column) * LANES,), value)
            for row in range(rows):
                for column in range(columns):
                    places[row * columns + column] = (row * span + column) * LANES
            _correlate(tile, places, rows * columns, taps[:count], weight[block], result)
            for row in range(rows):
                for column in range(columns):
                    at, j = (n, top + row, left + column, c), row * columns + column
                    value, own = load_head(result, (j, 0)), load_head(x, at)
                    store(out, at, value if backward else own + (value + load_head(bias, (c,))))
                    if backward:
                        store(inputs, (j, 0), (own - centre) * scale + shift)
            for row in range(rows if backward else 0):  # a row at a time fits the first cache
                line = slice(row * columns, (row + 1) * columns)
                _correlate(tile, taps, count, places[line], inputs[line], result)
                for tap in range(count):
                    at = band, block, tap, 0
                    store(sums, at, load_head(sums, at) + load_head(result, (tap, 0)))
