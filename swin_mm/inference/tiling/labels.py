"""Blending the logits of tiles into one label map."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from swin_mm.inference.tiling.grid import Tile, overlap_of, tiles_of
from swin_mm.ops.pixels import resize_argmax

STRIDE = 4  # pixels per cell of logits


def label_type(classes: int) -> np.dtype:
    return np.min_scalar_type(classes - 1)


def label_in_tiles(
    logits_of: Callable[[Tile], Tensor], size: tuple[int, int], side: int
) -> np.ndarray:
    """The label map of logits that fade from each tile into the next across their overlap.

    `logits_of` gives (classes, ceil(h / STRIDE), ceil(w / STRIDE)) for a tile.
    """
    height, width = size
    shared = overlap_of(side) // STRIDE
    # The later tile's weight. With two cells of none, the earlier tile can finish one cell of
    # the overlap, so that no pixel is interpolated from the edge of either's logits.
    fade = (torch.arange(shared) - 1).clamp(min=0) / (shared - 1)
    labels = from_left = None
    # What a row hands down to the next grows with the image's width, so it waits on disk.
    with TemporaryDirectory() as folder:
        for tile in tiles_of(size, side):
            logits = logits_of(tile).cpu().clone()
            if labels is None:
                labels = np.empty((height, width), label_type(len(logits)))
            if tile.left and from_left is not None:
                logits[..., :shared] = from_left.lerp(logits[..., :shared], fade)
            if tile.right < width:
                from_left = logits[..., -shared:].clone()
                logits = logits[..., : 2 - shared]
                tile = tile._replace(right=tile.right - (shared - 1) * STRIDE)

            from_above = Path(folder, f"{tile.left}.npy")
            if tile.top:
                above = torch.from_numpy(np.load(from_above))
                logits[:, :shared] = above.lerp(logits[:, :shared], fade[:, None])
            if tile.bottom < height:
                np.save(from_above, logits[:, -shared:].numpy())
                logits = logits[:, : 2 - shared]
                tile = tile._replace(bottom=tile.bottom - (shared - 1) * STRIDE)

            found = resize_argmax(logits, (logits.shape[1] * STRIDE, logits.shape[2] * STRIDE))
            x, y, target = STRIDE * bool(tile.left), STRIDE * bool(tile.top), tile.of(labels)
            target[y:, x:] = found[y : target.shape[0], x : target.shape[1]].numpy()
    assert labels is not None
    return labels
