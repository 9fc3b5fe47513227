"""CPU kernels on float32 (tokens, channels) arrays: norms, residuals and activations.

Each runs on parts `start` to `stop` of PARTS runs of rows. A part has its own row of `sums`, so
results do not depend on the thread count. An `affine` array (3, channels) holds a centre, a scale
and a shift, for `(x - centre) * scale + shift`. Row i of a strip is token `order[i]` of the map.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from swin_mm.ops.cpu.simd import exp, if_less, inline, kernel, lane_sum, store, vectors_of
from swin_mm.ops.dispatch import TOKEN_LANES as LANES

PARTS = 32
load, zeros = vectors_of(LANES)


@inline
def _moments(x: ndarray, token: int, eps: float) -> tuple:
    """A token's mean and inverse deviation; neutral values if `eps` is negative."""
    if eps < 0:
        return np.float32(0), np.float32(1)
    channels, total, squares = x.shape[1], zeros(x), zeros(x)
    for c in range(0, channels, LANES):
        total += load(x, (token, c))
    mean = lane_sum(total) / np.float32(channels)
    for c in range(0, channels, LANES):
        centred = load(x, (token, c)) - mean
        squares += centred * centred
    return mean, np.float32(1) / np.sqrt(lane_sum(squares) / np.float32(channels) + np.float32(eps))


@kernel
def normalise(
    start: int,
    stop: int,
    x: ndarray,
    order: ndarray,
    out: ndarray,
    affine: ndarray,
    eps: float,
    floor: float,
) -> None:
    """out = affine(x[order]), after standardising each token unless `eps` is negative.

    Results below `floor` become zero.
    """
    for i in range(len(order) * start // PARTS, len(order) * stop // PARTS):
        token = order[i]
        mean, inverse = _moments(x, token, eps)
        for c in range(0, x.shape[1], LANES):
            centred = (load(x, (token, c)) - mean) * inverse - load(affine, (0, c))
            value = centred * load(affine, (1, c)) + load(affine, (2, c))
            store(out, (i, c), if_less(value, floor, 0, value))


@kernel
def normalise_backward(
    start: int,
    stop: int,
    x: ndarray,
    order: ndarray,
    grad: ndarray,
    affine: ndarray,
    eps: float,
    floor: float,
    base: ndarray,
    out: ndarray,
    sums: ndarray,
) -> None:
    """out[order] = x's gradient + base[order], unless `base` is empty.

    `sums` (PARTS, 2, channels) gains the gradients of the scale and the shift.
    """
    channels = x.shape[1]
    share = np.float32(0 if eps < 0 else 1 / channels)
    for part in range(start, stop):
        for i in range(len(order) * part // PARTS, len(order) * (part + 1) // PARTS):
            token, total, along = order[i], zeros(x), zeros(x)
            mean, inverse = _moments(x, token, eps)
            for c in range(0, channels, LANES):
                centred = (load(x, (token, c)) - mean) * inverse - load(affine, (0, c))
                value = centred * load(affine, (1, c)) + load(affine, (2, c))
                g = if_less(value, floor, 0, load(grad, (i, c)))
                store(sums, (part, 0, c), load(sums, (part, 0, c)) + g * centred)
                store(sums, (part, 1, c), load(sums, (part, 1, c)) + g)
                g *= load(affine, (1, c))
                store(out, (token, c), g)
                total += g
                along += g * centred
            offset, derivative = lane_sum(total) * share, lane_sum(along) * share * inverse
            for c in range(0, channels, LANES):
                g = (
                    load(out, (token, c)) - offset - (load(x, (token, c)) - mean) * derivative
                ) * inverse
                store(out, (token, c), g + load(base, (token, c)) if len(base) else g)


@kernel
def add_rows(
    start: int, stop: int, x: ndarray, order: ndarray, rows: ndarray, affine: ndarray, out: ndarray
) -> None:
    """out[order] = x[order] + affine(rows)."""
    for i in range(len(order) * start // PARTS, len(order) * stop // PARTS):
        token = order[i]
        for c in range(0, x.shape[1], LANES):
            scaled = (load(rows, (i, c)) - load(affine, (0, c))) * load(affine, (1, c))
            store(out, (token, c), load(x, (token, c)) + (scaled + load(affine, (2, c))))


@inline
def _gelu(x: Any) -> tuple:
    """The value and the derivative, from erf to 1.5e-7 (Abramowitz and Stegun, 7.1.26)."""
    bell = exp(x * x * -0.5)
    t = 1 / (1 + 0.2316418883 * if_less(x, 0, 0 - x, x))
    series = ((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368
    tail = (series * t + 0.127414796) * t * bell
    share = if_less(x, 0, tail, 1 - tail)
    return x * share, share + x * bell * 0.3989422804


@inline
def _relu6(x: Any) -> tuple:
    return if_less(6, x, 6, if_less(x, 0, 0, x)), if_less(0, x, if_less(x, 6, 1, 0), 0)


@kernel
def activate(start: int, stop: int, x: ndarray, bias: ndarray, out: ndarray, gelu: bool) -> None:
    """out = GELU or ReLU6 of x + bias."""
    for i in range(len(x) * start // PARTS, len(x) * stop // PARTS):
        for c in range(0, x.shape[1], LANES):
            value = load(x, (i, c)) + load(bias, (c,))
            store(out, (i, c), _gelu(value)[0] if gelu else _relu6(value)[0])


@kernel
def activate_backward(
    start: int,
    stop: int,
    x: ndarray,
    bias: ndarray,
    out: ndarray,
    gelu: bool,
    grad: ndarray,
    sums: ndarray,
) -> None:
    """`activate`, which also turns `grad` into x's and adds it to `sums` (PARTS, channels)."""
    for part in range(start, stop):
        for i in range(len(x) * part // PARTS, len(x) * (part + 1) // PARTS):
            for c in range(0, x.shape[1], LANES):
                value = load(x, (i, c)) + load(bias, (c,))
                value, derivative = _gelu(value) if gelu else _relu6(value)
                g = load(grad, (i, c)) * derivative
                store(out, (i, c), value)
                store(grad, (i, c), g)
                store(sums, (part, c), load(sums, (part, c)) + g)


@kernel
def channel_sums(start: int, stop: int, x: ndarray, sums: ndarray) -> None:
    """`sums` (N, parts, 2, C) gains the sums and squares of x (N, tokens, C) less token 0."""
    tokens, parts = x.shape[1], sums.shape[1]
    for item in range(start, stop):
        n, part = divmod(item, parts)
        for i in range(tokens * part // parts, tokens * (part + 1) // parts):
            for c in range(0, x.shape[2], LANES):
                value = load(x, (n, i, c)) - load(x, (n, 0, c))
                store(sums, (n, part, 0, c), load(sums, (n, part, 0, c)) + value)
                store(sums, (n, part, 1, c), load(sums, (n, part, 1, c)) + value * value)


@kernel
def rescale(start: int, stop: int, x: ndarray, affine: ndarray, floor: float) -> None:
    """Apply each image's `affine` (3, N, C) to x (N, tokens, C), for items of one token."""
    for item in range(start, stop):
        n, i = divmod(item, x.shape[1])
        for c in range(0, x.shape[2], LANES):
            scaled = (load(x, (n, i, c)) - load(affine, (0, n, c))) * load(affine, (1, n, c))
            value = scaled + load(affine, (2, n, c))
            store(x, (n, i, c), if_less(value, floor, 0, value))
