"""Multi-scale deformable attention (Zhu et al., 2021)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops import dispatch
from swin_mm.ops.precision import upcast


def deformable_attention(
    values: Tensor, sizes: Sequence[Sequence[int]], places: Tensor, weights: Tensor
) -> Tensor:
    """Weighted sums of bilinear samples, (N, queries, heads · channels), in float32 at least.

    Args:
        values: (N, tokens, heads, channels), the levels' maps one after another.
        sizes: each level's height and width.
        places: (N, queries, heads, levels, points, 2): x and y from 0 to 1. Outside is zero.
        weights: (N, queries, heads, levels, points).
    """
    values, places, weights = map(upcast, (values, places, weights))
    fits = values.dtype == torch.float32 and values.shape[3] == dispatch.TOKEN_LANES
    if fits and dispatch.uses_kernels(places):
        from swin_mm.ops.cpu.deformable import Sample  # loads numba

        return Sample.apply(sizes, *(x.contiguous() for x in (values, places, weights))).flatten(2)
    # (N · heads, channels, tokens); (N · heads, queries, levels, points, ·)
    maps = values.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in sizes], dim=2)
    grids, shares = (x.transpose(1, 2).flatten(0, 1) for x in (2 * places - 1, weights))
    total = values.new_zeros(())
    for level, (own, size) in enumerate(zip(maps, sizes, strict=True)):
        samples = F.grid_sample(own.unflatten(2, size), grids[:, :, level], align_corners=False)
        total = total + upcast(samples * shares[:, None, :, level]).sum(dim=3)
    return total.unflatten(0, (values.shape[0], -1)).flatten(1, 2).mT
