"""Resize class logits and reduce them in strips, never holding classes × the full image."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.errors import UserError
from swin_mm.ops import dispatch
from swin_mm.ops.precision import widened
from swin_mm.ops.resample import resize_matrix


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


def _argmax(scores: Tensor) -> Tensor:
    """Over the last axis. On a CPU numpy's is vectorised, and torch's is not."""
    scores = scores.detach()
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _contenders(logits: Tensor) -> Tensor:
    """The classes of (C, h, w) that can win anywhere once the logits are enlarged.

    After two resizes, a pixel is a weighted mean of at most 3×3 cells. A class whose highest
    logit there is below another's lowest cannot win it.
    """
    cells = logits.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)  # channels-last
    highest, lowest = F.max_pool2d(cells, 3, 1, 1), -F.max_pool2d(-cells, 3, 1, 1)
    beaten = highest < lowest.amax(1, keepdim=True)
    return (~beaten.all((0, 2, 3))).nonzero()[:, 0]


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
    logits = widened(logits)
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
    images = widened(logits).reshape(-1, *logits.shape[-3:])
    labels = logits.new_empty((len(images), *size), dtype=torch.long)
    enlarged = rows.padded >= images.shape[2] and columns.padded >= images.shape[3]
    prunes = enlarged and dispatch.prunes_classes(images, size)
    with torch.autocast(logits.device.type, enabled=False):
        for strip, source, weights in _strips(images, rows, columns):
            for image, out in zip(images, labels, strict=True):
                part = image[:, source]
                if prunes:
                    classes = _contenders(part)
                    out[strip] = classes[_argmax(_resize_strip(part[classes], weights, columns))]
                else:
                    out[strip] = _argmax(_resize_strip(part, weights, columns))
    return labels.view(*logits.shape[:-3], *size)


class _CrossEntropy(torch.autograd.Function):
    """Takes each strip's gradient while the strip is at hand, and keeps only their small sum."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, pixel_weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        rows, columns = _axes((labels.shape[1], labels.shape[2]), align_corners=align_corners)
        gradient, predicted = torch.zeros_like(logits), torch.empty_like(labels)
        losses = []
        for strip, source, weights in _strips(logits, rows, columns):
            for n in range(len(logits)):
                part = logits[n, :, source].detach().requires_grad_(ctx.needs_input_grad[0])
                with torch.enable_grad():
                    scores = _resize_strip(part, weights, columns)
                predicted[n, strip] = _argmax(scores)
                target, weight = labels[n, strip, :, None], pixel_weights[n, strip, :, None]
                log_chances = scores.log_softmax(-1)
                losses.append(-(log_chances.gather(-1, target) * weight).sum())
                if scores.requires_grad:  # d loss / d scores = weight * (softmax - one-hot)
                    slope = log_chances.exp_().mul_(weight)
                    slope.scatter_(-1, target, slope.gather(-1, target) - weight)
                    gradient[n, :, source] += torch.autograd.grad(scores, part, slope)[0]
        ctx.save_for_backward(gradient)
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
    logits = widened(logits)
    with torch.autocast(logits.device.type, enabled=False):
        return _CrossEntropy.apply(logits, labels, pixel_weights.to(logits), align_corners)
