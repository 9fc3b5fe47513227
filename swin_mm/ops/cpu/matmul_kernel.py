"""A blocked float32 matmul for AVX-512, which can round its operands to bfloat16.

Blocks of both operands are copied into cache-sized buffers of 32-bit words. A word is one float32
or two bfloat16, those of k and k + 16, so both precisions share all but one instruction.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from swin_mm.ops.cpu import simd
from swin_mm.ops.cpu.simd import if_less, inline, kernel, load_first, prefetch, store, store_first

ROWS, COLUMNS = 6, 64  # of a tile of the result, which takes 24 of the 32 registers
_BAND = 48  # rows of `a` that are copied at a time: whole tiles, and whole squares of 16
_DEPTH = 384  # words along k, so that a tile's rows of `a` stay in the first-level cache
_PITCH = _DEPTH + 16  # and fall into different sets of it
_BLOCK = 96 * 1024  # words of `b`, which stay in the second-level cache
_BAND_AT, _BLOCK_AT = 16 * 16, 16 * 16 + _BAND * _PITCH  # in a thread's work buffer, after a square
WORK = _BLOCK_AT + _BLOCK

load, zeros = simd.vectors_of(16)


class Part(NamedTuple):
    """A part of an operand, as `lines` runs of `length` values, `step` apart."""

    at: int
    step: int
    lines: int
    length: int


@inline
def _part(matrix: tuple, batch: int, top: int, rows: int, left: int, columns: int) -> Part:
    _, batch_step, row_step, column_step = matrix
    at = batch * batch_step + top * row_step + left * column_step
    if column_step == 1:
        return Part(at, row_step, rows, columns)
    return Part(at, column_step, columns, rows)


@inline
def _read(x: ndarray, at: int, exists: bool, count: int, ahead: int) -> Any:
    """Up to 16 values from `at` on, then zeros. It starts to fetch those that lie `ahead`."""
    prefetch(x, (at + ahead,))
    return load_first(x, (at,), count, zeros(x)) if exists else zeros(x)


@inline
def _pack(x: ndarray, part: Part, along_k: bool, pairs: bool, is_a: bool, work: ndarray) -> None:
    """Copy a part, whose lines may run `along_k`, into the band or the block, by squares of 16.

    The band is (rows, _PITCH), and the block (panels, words, COLUMNS).
    """
    span = 32 if pairs else 16
    down, across = (16, span) if along_k else (span, 16)
    words = -(-(part.length if along_k else part.lines) // span) * 16
    pitch, transposes, ahead = _PITCH if is_a else COLUMNS, along_k != is_a, down * part.step
    for top in range(0, part.lines, down):
        for left in range(0, part.length, across):
            index, k = (top, left) if along_k else (left, top)
            word = k // 2 if pairs else k
            if is_a:
                target = _BAND_AT + index * _PITCH + word
            else:
                target = _BLOCK_AT + (index // COLUMNS * words + word) * COLUMNS + index % COLUMNS
            to, to_step = (0, 16) if transposes else (target, pitch)
            lines, length = part.lines - top, part.length - left
            for line in range(16):
                at = part.at + (top + line) * part.step + left
                values = _read(x, at, line < lines, length, ahead)
                if pairs and along_k:
                    others = _read(x, at + 16, line < lines, length - 16, ahead)
                    values = simd.bfloat16_pair(values, others)
                elif pairs:
                    others = _read(x, at + 16 * part.step, line + 16 < lines, length, ahead)
                    values = simd.bfloat16_pair(values, others)
                store(work, (to + line * to_step,), values)
            if transposes:
                simd.transpose(work, (0,), 16, work, (target,), pitch)


def _tile_of(columns: int) -> Callable:
    load_row, nothing = simd.vectors_of(columns)

    @inline
    def tile(
        work: ndarray, a_at: int, b_at: int, words: int, pairs: bool, out: ndarray, part: Part,
        bias: ndarray, bias_at: int, adds: bool, relu: bool,
    ) -> None:  # fmt: skip
        """Write the tile at the corner of `part`, from the band at `a_at` and a block's panel."""
        for row in range(ROWS):
            for column in range(0, columns, 16):
                prefetch(out, (part.at + row * part.step + column,))
        first = nothing(work)
        if bias_at >= 0:
            first = load_first(bias, (bias_at,), part.length, first)
        totals = first, first, first, first, first, first
        if pairs:
            for word in range(words):
                b = load_row(work, (b_at + word * COLUMNS,))
                totals = simd.add_outer_pairs(work, (a_at + word,), _PITCH, b, totals)
        else:
            for word in range(words):
                b = load_row(work, (b_at + word * COLUMNS,))
                totals = simd.add_outer(work, (a_at + word,), _PITCH, b, totals)
        for row in range(ROWS):
            if row < part.lines:
                at, total = (part.at + row * part.step,), totals[row]
                if adds:
                    total += load_first(out, at, part.length, nothing(work))
                store_first(out, at, part.length, if_less(total, 0, 0, total) if relu else total)

    return tile


_tile, _half_tile = _tile_of(COLUMNS), _tile_of(COLUMNS // 2)


@inline
def _cut(total: int, unit: int, piece: int, pieces: int) -> tuple[int, int]:
    """The start and length of one of nearly equal pieces, each of whole units."""
    units = -(-total // unit)
    start = units * piece // pieces * unit
    return start, min(total, units * (piece + 1) // pieces * unit) - start


@kernel
def multiply(
    start: int,
    stop: int,
    threads: int,
    grid: tuple,
    shape: tuple,
    a: tuple,
    b: tuple,
    out: tuple,
    bias_address: int,
    add: bool,
    relu: bool,
    pairs: bool,
    work_address: int,
) -> None:
    """out = a @ b + bias, plus its old values with `add`, then ReLU if asked; `pairs` rounds.

    `shape` is (m, n, k), and `grid` the matrices in the batch and the pieces down and across each.
    A matrix is its address and its three strides, of which the last or the middle one is 1.
    `work_address` has WORK words for each thread, and a `bias_address` of 0 means no bias.
    """
    (batches, down, across), (m, n, k) = grid, shape
    left, right, result = simd.floats_at(a[0]), simd.floats_at(b[0]), simd.floats_at(out[0])
    bias, work = simd.floats_at(bias_address), simd.floats_at(work_address + 4 * WORK * start)
    span = 32 if pairs else 16
    layers = -(-k // (_DEPTH * span // 16))
    widest = _BLOCK // (-(-k // (span * layers)) * 16) // COLUMNS * COLUMNS
    across *= -(-n // (across * widest))
    items = batches * down * across
    for item in range(items * start // threads, items * stop // threads):
        batch, (top, height) = item // (down * across), _cut(m, ROWS, item // across % down, down)
        j0, width = _cut(n, COLUMNS, item % across, across)
        for layer in range(layers if height > 0 and width > 0 else 0):
            k0, depth = _cut(k, span, layer, layers)
            words = -(-depth // span) * 16
            _pack(right, _part(b, batch, k0, depth, j0, width), b[3] != 1, pairs, False, work)
            for i0 in range(top, top + height, _BAND):
                rows = min(_BAND, top + height - i0)
                _pack(left, _part(a, batch, i0, rows, k0, depth), a[3] == 1, pairs, True, work)
                for i in range(0, rows, ROWS):
                    for j in range(0, width, COLUMNS):
                        arguments = (
                            work, _BAND_AT + i * _PITCH, _BLOCK_AT + j * words, words, pairs,
                            result, _part(out, batch, i0 + i, rows - i, j0 + j, width - j),
                            bias, j0 + j if bias_address and layer == 0 else -1,
                            add or layer > 0, relu and layer == layers - 1,
                        )  # fmt: skip
                        if width - j > COLUMNS // 2:
                            _tile(*arguments)
                        else:
                            _half_tile(*arguments)


@kernel
def transpose(start: int, stop: int, shape: tuple, x: tuple, out_address: int) -> None:
    """The contiguous transposes of matrices of `shape`, for items (matrix, 16 of its columns)."""
    (rows, columns), square = shape, np.zeros(16 * 16, np.float32)
    source, out = simd.floats_at(x[0]), simd.floats_at(out_address)
    for item in range(start, stop):
        batch, left = divmod(item, -(-columns // 16))
        left *= 16
        for top in range(0, rows, 16):
            for i in range(min(16, rows - top)):
                at = batch * x[1] + (top + i) * x[2] + left
                store(square, (16 * i,), load_first(source, (at,), columns - left, zeros(out)))
            simd.transpose(square, (0,), 16, square, (0,), 16)
            for j in range(min(16, columns - left)):
                at = (batch * columns + left + j) * rows + top
                store_first(out, (at,), rows - top, load(square, (16 * j,)))
