"""A CPU kernel that resizes float32 class logits a pixel at a time, and reduces them at once."""

from typing import Any

import numpy as np
from numpy import ndarray

from swin_mm.ops.cpu.simd import exp, if_less, inline, kernel, lane_max, lane_sum, store, vectors_of

LANES = 16
NO_CLASS = -1e30  # the logit that pads the classes to whole vectors
load, zeros = vectors_of(LANES)


@inline
def _mix(x: ndarray, cells: ndarray, weights: ndarray, i: int, c: int) -> Any:
    """The weighted sum of the rows `cells[i]` of `x`, from column c on."""
    total = zeros(x)
    for tap in range(cells.shape[1]):
        total += weights[i, tap] * load(x, (cells[i, tap], c))
    return total


@inline
def _spread(
    x: ndarray, cells: ndarray, weights: ndarray, i: int, c: int, grad: Any, first: int
) -> None:
    """Add the gradient of `_mix` to `x`, which starts at row `first`."""
    for tap in range(cells.shape[1]):
        at = cells[i, tap] - first, c
        store(x, at, load(x, at) + weights[i, tap] * grad)


@kernel
def reduce_pixels(
    start: int,
    stop: int,
    step: int,
    logits: ndarray,
    rows: tuple,
    columns: tuple,
    predicted: ndarray,
    labels: ndarray,
    pixel_weights: ndarray,
    losses: ndarray,
    grads: ndarray,
) -> None:
    """predicted (H, W) = the argmax of resized logits (h, w, C), for strips of `step` rows.

    `rows` and `columns` hold each pixel's cells and their weights. Unless `labels` is empty, each
    strip adds its weighted cross-entropy to `losses` (strips,), and that sum's gradient to `grads`
    (strips, rows from the strip's first cell on, w · C).
    """
    (height, width), (_, cells, classes) = predicted.shape, logits.shape
    lines, numbers = logits.reshape(len(logits), -1), np.arange(classes).astype(np.float32)
    line, grad_line = np.zeros(cells * classes, np.float32), np.zeros(cells * classes, np.float32)
    scores = np.empty(classes, np.float32)
    pixels, grad_pixels = line.reshape(cells, classes), grad_line.reshape(cells, classes)
    (ys, y_weights), (xs, x_weights) = rows, columns
    for strip in range(start, stop):
        for y in range(strip * step, min(strip * step + step, height)):
            for c in range(0, len(line), LANES):
                store(line, (c,), _mix(lines, ys, y_weights, y, c))
            for x in range(width):
                best, winners = zeros(line) + NO_CLASS / 2, zeros(line)  # pads never win
                for c in range(0, classes, LANES):
                    score = _mix(pixels, xs, x_weights, x, c)
                    store(scores, (c,), score)
                    winners = if_less(best, score, load(numbers, (c,)), winners)
                    best = if_less(best, score, score, best)
                top = lane_max(best)
                predicted[y, x] = -lane_max(if_less(best, top, -np.inf, 0 - winners))  # the first
                if not len(labels):
                    continue
                label, weight, total = labels[y, x], pixel_weights[y, x], zeros(line)
                margin = top - scores[label]
                for c in range(0, classes, LANES):
                    odds = exp(load(scores, (c,)) - top)
                    store(scores, (c,), odds)
                    total += odds
                denominator = lane_sum(total)
                losses[strip] += weight * (np.log(denominator) + margin)
                for c in range(0, classes, LANES):  # weight * (softmax - one-hot)
                    apart = load(numbers, (c,)) - label
                    grad = load(scores, (c,)) * (weight / denominator)
                    grad -= if_less(0, apart * apart, 0, weight)
                    _spread(grad_pixels, xs, x_weights, x, c, grad, 0)
            if len(labels):
                strip_grads, first = grads[strip], ys[strip * step, 0]
                for c in range(0, len(line), LANES):
                    _spread(strip_grads, ys, y_weights, y, c, load(grad_line, (c,)), first)
                    store(grad_line, (c,), zeros(line))
