"""Resize class logits and reduce them in strips, never holding classes × the full image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.errors import UserError
from swin_mm.ops import dispatch
from swin_mm.ops.cpu import host
from swin_mm.ops.precision import upcast
from swin_mm.ops.resample import resize_matrix
from swin_mm.ops.rle import MaskCrop

_PARTS = 32  # strips of an image that the threads share


@dataclass(frozen=True)
class _Axis:
    """What happens along one axis: resize to `padded`, crop, flip, resize to `size`."""

    padded: int
    size: int
    before: int = 0
    after: int = 0
    flip: bool = False
    align_corners: bool = False

    def apply(self, x: Tensor) -> Tensor:
        """Do it along the last axis of (N, C, rows, length)."""
        x = self._resize(x, self.padded)
        if self.before or self.after:
            x = x[..., self.before : self.padded - self.after]
        return self._resize(x.flip(3) if self.flip else x, self.size)

    def _resize(self, x: Tensor, length: int) -> Tensor:
        if x.shape[3] == length:
            return x
        size = x.shape[2], length
        return F.interpolate(x, size, mode="bilinear", align_corners=self.align_corners)

    def matrix(self, source: int, dtype: torch.dtype) -> Tensor:
        """The same steps as a (size, source) matrix on the CPU."""
        cpu = torch.device("cpu")
        first = resize_matrix(source, self.padded, self.align_corners, dtype, cpu)
        return self.apply(first.T[None, :, None])[0, :, 0].T

    def taps(self, source: int) -> tuple[np.ndarray, np.ndarray]:
        """The same steps as the cells that each pixel mixes and their weights, (size, 2 or 4)."""
        cells, weights = self._neighbours(source, self.padded)
        kept = np.arange(self.before, self.padded - self.after)[:: -1 if self.flip else 1]
        if len(kept) == self.size:
            return cells[kept], weights[kept]
        pixels, shares = self._neighbours(len(kept), self.size)
        both = cells[kept[pixels]], weights[kept[pixels]] * shares[..., None]
        return both[0].reshape(self.size, 4), both[1].reshape(self.size, 4)

    def _neighbours(self, source: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Resizing a ramp gives the place that each pixel samples."""
        ramp = torch.arange(source, dtype=torch.float64).view(1, 1, 1, -1)
        share, first = np.modf(self._resize(ramp, length).numpy().reshape(-1, 1))
        cells = np.minimum(first.astype(np.int64) + np.arange(2), source - 1)
        return cells, np.hstack([1 - share, share]).astype(np.float32)


@lru_cache(maxsize=8)
def _taps_on(device: torch.device, axis: _Axis, source: int) -> tuple[Tensor, Tensor]:
    cells, weights = (torch.from_numpy(part).contiguous() for part in axis.taps(source))
    return cells.int().to(device, non_blocking=True), weights.to(device, non_blocking=True)


def _triton_inputs(logits: Tensor, rows: _Axis, columns: _Axis) -> tuple[Any, Any, Any]:
    device, (height, width) = logits.device, logits.shape[2:]
    return logits, _taps_on(device, rows, height), _taps_on(device, columns, width)


def _uses_kernel(logits: Tensor) -> bool:
    return dispatch.uses_kernels(logits) and logits.dtype == torch.float32


def _reduce(
    logits: Tensor, rows: _Axis, columns: _Axis, predicted: Tensor, *truth: Tensor
) -> tuple[float, Tensor]:
    """Fill `predicted` (H, W) with the argmax of one image's resized logits, on a CPU.

    Given labels and pixel weights, also returns the weighted cross-entropy and its gradient.
    """
    from swin_mm.ops.cpu.pixel_kernels import LANES, NO_CLASS, reduce_pixels  # loads numba

    classes, height, width = logits.shape
    cells = F.pad(logits.detach().permute(1, 2, 0), (0, -classes % LANES), value=NO_CLASS)
    down, step = rows.taps(height), -(-rows.size // _PARTS)
    spans = [(down[0][y, 0], down[0][y : y + step].max() + 1) for y in range(0, rows.size, step)]
    longest = max(stop - start for start, stop in spans) if truth else 0
    losses, grads = np.zeros(len(spans)), cells.new_zeros(len(spans), longest, *cells.shape[1:])
    labels, weights = truth or (predicted[:0], logits.new_empty(0, 0))
    host.parallel_for(
        reduce_pixels,
        *(len(spans), step, cells.contiguous().numpy(), down, columns.taps(width)),
        *(part.contiguous().numpy() for part in (predicted, labels, weights)),
        *(losses, grads.flatten(2).numpy()),
    )
    gradient = cells.new_zeros(cells.shape if truth else (0, 0, 0))
    for (start, stop), grad in zip(spans, grads, strict=True) if truth else ():
        gradient[start:stop] += grad[: stop - start]
    return losses.sum(), gradient[..., :classes].permute(2, 0, 1)


def _strips(logits: Tensor, rows: _Axis, columns: _Axis) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each strip: its output rows, the rows of `logits` they need, and the weights between."""
    matrix = rows.matrix(logits.shape[-2], logits.dtype)
    weights = matrix.to(logits.device, non_blocking=True)
    line = logits.shape[-3] * max(columns.size, columns.padded)
    # Neighbouring strips share a source row or two, which thin ones would widen again and again.
    step = max(dispatch.strip_elements(logits) // line, 16)
    for top in range(0, rows.size, step):
        strip = slice(top, top + step)
        used = matrix[strip].any(0).nonzero()
        source = slice(int(used[0]), int(used[-1]) + 1)
        yield strip, source, weights[strip, source]


def _resize_strip(source: Tensor, weights: Tensor, columns: _Axis) -> Tensor:
    """(C, source rows, w) -> (rows, W, C)."""
    wide = columns.apply(source.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2))
    lines = wide.permute(0, 2, 3, 1).reshape(source.shape[1], -1)
    return (weights @ lines).view(len(weights), columns.size, -1)


def _axes(
    size: tuple[int, int],
    padded_size: tuple[int, int] | None = None,
    padding: tuple[int, int, int, int] = (0, 0, 0, 0),
    flip: str | None = None,
    align_corners: bool = False,
) -> tuple[_Axis, _Axis]:
    if flip not in (None, "horizontal", "vertical"):
        raise UserError(f"Cannot undo a {flip!r} flip: use 'horizontal' or 'vertical'.")
    (height, width), (left, right, top, bottom) = padded_size or size, padding
    return (
        _Axis(height, size[0], top, bottom, flip == "vertical", align_corners),
        _Axis(width, size[1], left, right, flip == "horizontal", align_corners),
    )


def resize_logits(logits: Tensor, size: tuple[int, int], **steps: Any) -> Tensor:
    """The full-size logits (classes, H, W) that `resize_argmax` reduces."""
    rows, columns = _axes(size, **steps)
    logits = upcast(logits)
    with torch.autocast(logits.device.type, enabled=False):
        out = logits.new_empty(len(logits), *size)
        for strip, source, weights in _strips(logits, rows, columns):
            out[:, strip] = _resize_strip(logits[:, source], weights, columns).permute(2, 0, 1)
    return out


@torch.no_grad()
def resize_argmax(logits: Tensor, size: tuple[int, int], **steps: Any) -> Tensor:
    """The int64 label map (..., H, W) of logits (..., classes, h, w) resized bilinearly to `size`.

    As in mmseg, the logits may first be resized to the network's input, `padded_size=(H, W)`,
    cropped by `padding=(left, right, top, bottom)` and given a "horizontal" or "vertical" `flip`.
    `align_corners` applies to both resizes.
    """
    rows, columns = _axes(size, **steps)
    images = upcast(logits).reshape(-1, *logits.shape[-3:])
    if dispatch.uses_triton(images):
        from swin_mm.ops.triton import pixels

        return pixels.argmax(*_triton_inputs(images, rows, columns)).view(*logits.shape[:-3], *size)
    labels = logits.new_empty((len(images), *size), dtype=torch.long)
    with torch.autocast(logits.device.type, enabled=False):
        for image, out in zip(images, labels, strict=True):
            if _uses_kernel(image):
                _reduce(image, rows, columns, out)
                continue
            for strip, source, weights in _strips(image, rows, columns):
                out[strip] = _resize_strip(image[:, source], weights, columns).argmax(-1)
    return labels.view(*logits.shape[:-3], *size)


def resize_masks(
    logits: Tensor, padded: Sequence[int], unpadded: Sequence[int], size: Sequence[int]
) -> Iterator[tuple[MaskCrop, float]]:
    """Where each of (N, h, w) logits is positive, and the mean probability there.

    They are resized to `padded`, cropped to `unpadded` and resized to `size`, but only around
    their positive cells.
    """
    axes = (_Axis(p, s, 0, p - u) for p, u, s in zip(padded, unpadded, size, strict=True))
    taps = [axis.taps(cells) for axis, cells in zip(axes, logits.shape[1:], strict=True)]
    down, across = (
        torch.zeros(len(cells), count).scatter_add_(1, *map(torch.from_numpy, (cells, weights)))
        for (cells, weights), count in zip(taps, logits.shape[1:], strict=True)
    )

    def span(is_positive: np.ndarray, cells: np.ndarray) -> tuple[slice, slice]:
        if not (near := np.flatnonzero(is_positive[cells].any(axis=1))).size:
            return slice(0, 0), slice(0, 0)
        return slice(near[0], near[-1] + 1), slice(cells[near].min(), cells[near].max() + 1)

    for mask in logits.float().cpu():
        positive = mask.numpy() > 0
        (rows, high), (columns, wide) = (span(positive.any(1 - i), taps[i][0]) for i in (0, 1))
        with torch.autocast("cpu", enabled=False):
            lines = mask[high, wide] @ across[columns, wide].T
            step, total = dispatch.strip_elements(mask) // max(lines.shape[1], 1) + 1, 0.0
            pixels = np.empty((rows.stop - rows.start, lines.shape[1]), bool)
            for top in range(0, len(pixels), step):
                strip = down[rows, high][top : top + step] @ lines
                np.greater(strip.numpy(), 0, out=pixels[top : top + step])
                total += float(F.threshold(strip.sigmoid_(), 0.5, 0, inplace=True).sum())
        crop = MaskCrop(int(columns.start), int(rows.start), pixels)
        yield crop, total / max(int(np.count_nonzero(pixels)), 1)


class _CrossEntropy(torch.autograd.Function):
    """Takes each strip's gradient while the strip is at hand, and keeps only their small sum."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, pixel_weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        rows, columns = _axes((labels.shape[1], labels.shape[2]), align_corners=align_corners)
        if dispatch.uses_triton(logits):
            from swin_mm.ops.triton import pixels

            inputs = *_triton_inputs(logits, rows, columns), labels, pixel_weights
            summed, predicted, wide = pixels.cross_entropy(*inputs)
            sides = logits.shape[3], columns.size
            across = resize_matrix(*sides, align_corners, logits.dtype, logits.device)
            ctx.save_for_backward(wide @ across)
            return summed, predicted
        gradient, predicted = torch.zeros_like(logits), labels.new_empty(labels.shape)
        ctx.save_for_backward(gradient)
        # The kernel checks no index, so a label that is no class goes to torch, which says so.
        if _uses_kernel(logits) and 0 <= labels.min() <= labels.max() < logits.shape[1]:
            total = 0.0
            for n, truth in enumerate(zip(labels, pixel_weights, strict=True)):
                loss, gradient[n] = _reduce(logits[n], rows, columns, predicted[n], *truth)
                total += loss
            return logits.new_tensor(total), predicted
        losses = []
        for strip, source, weights in _strips(logits, rows, columns):
            for n in range(len(logits)):
                part = logits[n, :, source].detach().requires_grad_(ctx.needs_input_grad[0])
                with torch.enable_grad():
                    scores = _resize_strip(part, weights, columns)
                predicted[n, strip] = scores.argmax(-1)
                target, weight = labels[n, strip, :, None], pixel_weights[n, strip, :, None]
                log_probs = scores.log_softmax(-1)
                losses.append(-(log_probs.gather(-1, target) * weight).sum())
                if scores.requires_grad:  # d loss / d scores = weight * (softmax - one-hot)
                    grad_scores = log_probs.exp_().mul_(weight)
                    grad_scores.scatter_(-1, target, grad_scores.gather(-1, target) - weight)
                    gradient[n, :, source] += torch.autograd.grad(scores, part, grad_scores)[0]
        return torch.stack(losses).sum(), predicted

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad, None, None, None


def resize_cross_entropy(
    logits: Tensor, labels: Tensor, pixel_weights: Tensor, align_corners: bool = False
) -> tuple[Tensor, Tensor]:
    """The weighted sum of cross-entropies of logits (N, classes, h, w) resized to labels (N, H, W),
    and the predicted labels. Computed in float32 even under autocast.
    """
    logits = upcast(logits)
    with torch.autocast(logits.device.type, enabled=False):
        return _CrossEntropy.apply(logits, labels, pixel_weights.to(logits), align_corners)
