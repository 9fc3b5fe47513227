"""A float32 matrix product on a CPU that skips the zeros of its left factor, as ReLU leaves them.

A tile of the right factor stays in the first-level cache, and each row of the left one adds up
only the tile's rows for which it has a value.
"""

import numpy as np
from numpy import ndarray
from torch import Tensor

from swin_mm.ops.dispatch import TOKEN_LANES as LANES
from swin_mm.ops.host import parallel_for
from swin_mm.ops.simd import inline, item, kernel, lowest_bit, prefetch, store, vectors_of

_DEPTH = 64  # a tile's rows: one for each bit of a mask
_WIDTH = 3 * LANES  # and its columns: twelve of AVX2's sixteen registers
load, zeros = vectors_of(LANES)


@inline
def _gather(a: ndarray, top: int, left: int, values: ndarray, masks: ndarray) -> tuple[int, int]:
    """Copy `a[top:, left:]` in its own order and mark its non-zeros. Returns the copy's steps."""
    rows, depth = len(masks), min(_DEPTH, a.shape[1] - left)
    if a.strides[0] > a.strides[1]:
        for i in range(rows):
            bits = np.int64(0)
            for line in range(0, _DEPTH, 16):
                prefetch(a, (top + i + 8, left + line))
            for k in range(depth):
                values[np.uint64(i * _DEPTH + k)] = value = item(a, (top + i, left + k))
                bits |= np.int64(value != 0) << k
            masks[i] = bits
        return _DEPTH, 1
    masks[:], pitch = 0, len(values) // _DEPTH
    for k in range(depth):
        for i in range(rows):
            values[np.uint64(k * pitch + i)] = value = item(a, (top + i, left + k))
            masks[i] |= np.int64(value != 0) << k
    return 1, pitch


@inline
def _add_tile(
    a: ndarray, steps: tuple, masks: ndarray, tile: ndarray, out: ndarray, at: tuple, width: int
) -> None:
    """Add the product to `out` from `at` on. `width` is a constant, so its tests cost nothing."""
    top, c = at
    for i in range(len(masks)):
        for line in range(0, width, 16):
            prefetch(out, (top + i + 2, c + line))
        s0 = load(out, (top + i, c))
        s1 = load(out, (top + i, c + LANES)) if width > LANES else s0
        s2 = load(out, (top + i, c + 2 * LANES)) if width > 2 * LANES else s0
        bits = masks[i]
        while bits:
            k = lowest_bit(bits)
            bits &= bits - 1
            value = item(a, (i * steps[0] + k * steps[1],))
            s0 += value * load(tile, (k * width,))
            s1 += value * load(tile, (k * width + LANES,))
            s2 += value * load(tile, (k * width + 2 * LANES,))
        store(out, (top + i, c), s0)
        if width > LANES:
            store(out, (top + i, c + LANES), s1)
        if width > 2 * LANES:
            store(out, (top + i, c + 2 * LANES), s2)


@kernel
def _multiply(start: int, stop: int, a: ndarray, b: ndarray, out: ndarray, add: bool) -> None:
    if not add:
        out[start:stop] = 0
    masks = np.empty(stop - start, np.int64)
    # An odd number of cache lines apart, a transposed copy's rows fall into different sets.
    values = np.empty(_DEPTH * 16 * (-(-len(masks) // 16) | 1), np.float32)
    tile = np.empty(_DEPTH * _WIDTH, np.float32)
    for left in range(0, len(b) if len(masks) else 0, _DEPTH):
        steps, c = _gather(a, start, left, values, masks), 0
        while c < out.shape[1]:
            rest = out.shape[1] - c
            width = 2 * LANES if rest == 4 * LANES else min(rest, _WIDTH)
            for k in range(min(_DEPTH, len(b) - left)):
                for j in range(0, width, LANES):
                    store(tile, (k * width + j,), load(b, (left + k, c + j)))
            if width == _WIDTH:
                _add_tile(values, steps, masks, tile, out, (start, c), _WIDTH)
            elif width == 2 * LANES:
                _add_tile(values, steps, masks, tile, out, (start, c), 2 * LANES)
            else:
                _add_tile(values, steps, masks, tile, out, (start, c), LANES)
            c += width


def multiply(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """out = a @ b, or += with `add`. `b` and `out` are contiguous, in whole LANES of columns."""
    parallel_for(_multiply, len(a), a.detach().numpy(), b.detach().numpy(), out.numpy(), add)
