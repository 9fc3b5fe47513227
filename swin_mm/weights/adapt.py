"""Fit trained tensors to another window size or number of input channels."""

import math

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
