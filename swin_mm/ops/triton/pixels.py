# ruff: noqa: ANN001, ANN202 (Triton reads annotations as its own types)
# mypy: allow-untyped-defs
"""Argmax and cross-entropy of bilinearly resized logits, which are never stored.

A thread owns one pixel, or one logit's gradient. An axis's taps are the cells that each of its
pixels mixes and their weights, both (pixels, taps).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_mm.ops.triton import launch

type Taps = tuple[Tensor, Tensor]
_BLOCK = 128
_SIZES = ["classes", "height", "width", "rows", "columns"]


@triton.jit
def _across(line, cells, weights, x, TAPS: tl.constexpr):
    """A row of logits at the pixels `x`."""
    value = tl.zeros(x.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        value += tl.load(weights + x * TAPS + tap) * tl.load(line + tl.load(cells + x * TAPS + tap))
    return value


@triton.jit(do_not_specialize=_SIZES)
def _reduce(
    logits, y_cells, y_weights, x_cells, x_weights, predicted, labels, log_sums, losses,
    classes, height, width, rows, columns,
    Y_TAPS: tl.constexpr, X_TAPS: tl.constexpr, LOSS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (image × row, block of columns). Pixels past a row's end repeat its last."""
    line = tl.program_id(0).to(tl.int64)
    x, y = tl.minimum(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), columns - 1), line % rows
    pixel = line * columns + x
    peak, best = tl.full((BLOCK,), -3e38, tl.float32), tl.zeros((BLOCK,), tl.int32)
    if LOSS:  # a label that is no class leaves its loss NaN
        label, total = tl.load(labels + pixel), tl.zeros((BLOCK,), tl.float32)
        own = tl.full((BLOCK,), float("nan"), tl.float32)
    for index in range(classes):
        top, score = (line // rows * classes + index) * height, tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(Y_TAPS):
            source = logits + (top + tl.load(y_cells + y * Y_TAPS + tap)) * width
            weight = tl.load(y_weights + y * Y_TAPS + tap)
            score += weight * _across(source, x_cells, x_weights, x, X_TAPS)
        if LOSS:
            ratio = tl.exp(-tl.abs(score - peak))
            total = tl.where(score > peak, total * ratio + 1, total + ratio)
            own = tl.where(label == index, score, own)
        best, peak = tl.where(score > peak, index, best), tl.maximum(peak, score)
    tl.store(predicted + pixel, best)
    if LOSS:
        tl.store(log_sums + pixel, peak + tl.log(total))
        tl.store(losses + pixel, peak - own + tl.log(total))


@triton.jit(do_not_specialize=_SIZES)
def _gradient(
    logits, y_cells, y_weights, x_cells, x_weights, spans, labels, log_sums, pixel_weights, grad,
    classes, height, width, rows, columns, BLOCK: tl.constexpr,
):  # fmt: skip
    """The loss's gradient for logits that are resized across, but not yet down.

    Grid: (image × class × row of logits, block of columns). `spans` holds the first and the last
    row of pixels that each row of logits reaches.
    """
    line = tl.program_id(0).to(tl.int64)
    x, cell = tl.minimum(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), columns - 1), line % height
    index, image = line // height % classes, line // height // classes
    above, below = line - tl.minimum(cell, 1), line + tl.minimum(height - 1 - cell, 1)
    upper = _across(logits + above * width, x_cells, x_weights, x, 2)
    own = _across(logits + line * width, x_cells, x_weights, x, 2)
    lower = _across(logits + below * width, x_cells, x_weights, x, 2)
    total = tl.zeros((BLOCK,), tl.float32)
    for y in range(tl.load(spans + 2 * cell), tl.load(spans + 2 * cell + 1)):
        first, second = tl.load(y_cells + 2 * y), tl.load(y_cells + 2 * y + 1)
        share = tl.where(first == cell, tl.load(y_weights + 2 * y), 0.0)
        share += tl.where(second == cell, tl.load(y_weights + 2 * y + 1), 0.0)
        score = share * own + (1 - share) * tl.where(first < cell, upper, lower)
        pixel = (image * rows + y) * columns + x
        error = tl.exp(score - tl.load(log_sums + pixel)) - (tl.load(labels + pixel) == index)
        total += share * tl.load(pixel_weights + pixel) * error
    tl.store(grad + line * columns + x, total)


def _reduce_pixels(logits: Tensor, down: Taps, across: Taps, *truth: Tensor) -> Tensor:
    size = len(down[0]), len(across[0])
    predicted = logits.new_empty(len(logits), *size, dtype=torch.long)
    grid = len(logits) * size[0], -(-size[1] // _BLOCK)
    tensors = logits, *down, *across, predicted, *(truth or [None] * 3)
    taps = dict(Y_TAPS=down[0].shape[1], X_TAPS=across[0].shape[1])
    launch(
        _reduce, grid, *tensors, *logits.shape[1:], *size, **taps, LOSS=bool(truth), BLOCK=_BLOCK
    )
    return predicted


def argmax(logits: Tensor, down: Taps, across: Taps) -> Tensor:
    """(N, H, W) labels from float32 logits (N, classes, h, w)."""
    return _reduce_pixels(logits.contiguous(), down, across)


def cross_entropy(
    logits: Tensor, down: Taps, across: Taps, labels: Tensor, pixel_weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted loss, the argmax, and the gradient (N, classes, h, W) of the widened logits."""
    logits, labels, pixel_weights = (x.contiguous() for x in (logits, labels, pixel_weights))
    log_sums, losses = logits.new_empty(labels.shape), logits.new_empty(labels.shape)
    predicted = _reduce_pixels(logits, down, across, labels, log_sums, losses)
    cells, (first, second) = (
        torch.arange(logits.shape[2], device=logits.device),
        down[0].T.contiguous(),
    )
    spans = [torch.searchsorted(second, cells), torch.searchsorted(first, cells, right=True)]
    grad = logits.new_empty(*logits.shape[:3], labels.shape[2])
    grid = grad.shape[:3].numel(), -(-labels.shape[2] // _BLOCK)
    tensors = logits, *down, *across, torch.stack(spans, 1), labels, log_sums, pixel_weights, grad
    launch(
        _gradient, grid, *tensors, *logits.shape[1:], *labels.shape[1:], BLOCK=_BLOCK, num_warps=1
    )
    return (losses * pixel_weights).sum(), predicted, grad
