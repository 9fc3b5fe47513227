"""Fit trained tensors to another window size, other input channels or other classes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def resize_bias_table(table: Tensor, side: int) -> Tensor:
    """Interpolate each head's square grid of offsets to `side`, bicubically as the authors do."""
    before = math.isqrt(len(table))
    # (offsets, heads) -> (1, heads, rows, columns)
    grid = table.float().T.reshape(1, -1, before, before)
    return F.interpolate(grid, size=(side, side), mode="bicubic")[0].flatten(1).T


def adapt_stem(weight: Tensor, channels: int) -> Tensor:
    """Repeat the filters over `channels` inputs in turn. A grey image keeps its response."""
    turns = torch.arange(max(channels, weight.shape[1]))
    shares = torch.zeros(channels, weight.shape[1], device=weight.device)
    shares[turns % channels, turns % weight.shape[1]] = 1
    return torch.einsum("oihw,ni->onhw", weight.float(), shares / shares.sum(0))


def carry_rows(
    old: Tensor, fresh: Tensor, theirs: list[str], ours: list[str], layer: Any
) -> Tensor:
    """`fresh`, with the rows of a `ClassLayer` that `old` has for the same class names."""
    each, odd = divmod(len(old) - layer.spare, len(theirs))
    if odd or fresh.shape != (each * len(ours) + layer.spare, *old.shape[1:]):
        return fresh

    def by_class(rows: Tensor, count: int) -> Tensor:  # (classes, each, ...), as a view
        rows = rows[: each * count]
        if layer.by_class:
            return rows.unflatten(0, (count, each))
        return rows.unflatten(0, (each, count)).transpose(0, 1)

    new = fresh.clone()
    source, target = by_class(old, len(theirs)), by_class(new, len(ours))
    new[each * len(ours) :] = old[each * len(theirs) :]
    for label, name in enumerate(ours):
        if name in theirs:
            target[label] = source[theirs.index(name)]
        elif layer.unless:  # a box or a mask is drawn much alike for any class
            target[label] = source.mean(dim=0)
    return new
