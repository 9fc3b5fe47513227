"""Window layouts: which token sits in which slot of which window, and who may attend to whom."""

from functools import lru_cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from swin_mm.ops.dispatch import exporting

Arrangement = Literal["regular", "shifted", "shuffled"]


class Layout(NamedTuple):
    """The windows of a batch of maps whose tokens are numbered in (image, row, column) order."""

    # (windows, slots) int64: a token's number; the token count for a pad slot
    index: Tensor  # type: ignore[assignment]
    groups: Tensor | None  # (windows, slots) uint8, or None where nothing is masked
    penalty: float  # added to the score of two slots in different groups
    padded: bool


def window_layout(
    shape: tuple[int, int, int],
    window: int,
    arrangement: Arrangement,
    *,
    hide_pads: bool,
    device: torch.device,
) -> Layout:
    """The layout for maps of `shape` (batch, height, width), padded at the bottom and right.

    Swin attends to its pad slots; Shuffle hides them. Nothing here reads a value back from
    the device, and a trace of it holds for every size.
    """
    return (_layout if exporting() else _cached_layout)(
        *shape, window, arrangement, hide_pads, device
    )


def _axis(
    side: int, window: int, arrangement: Arrangement, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each (window, slot)'s coordinate along one axis, and whether the shift wrapped it round."""
    count = (side + window - 1) // window
    windows = torch.arange(count, device=device)[:, None]
    slots = torch.arange(window, device=device)
    if arrangement == "shuffled":
        place = windows + slots * count
    else:
        place = windows * window + slots + (window // 2 if arrangement == "shifted" else 0)
    wrapped = (place >= count * window).long()
    return place - wrapped * (count * window), wrapped


def _layout(
    batch: int,
    height: int,
    width: int,
    window: int,
    arrangement: Arrangement,
    hide_pads: bool,
    device: torch.device,
) -> Layout:
    # Everything broadcasts to (image, window row, window column, slot row, slot column).
    y, wrapped_y = (part[:, None, :, None] for part in _axis(height, window, arrangement, device))
    x, wrapped_x = (part[None, :, None, :] for part in _axis(width, window, arrangement, device))
    image = torch.arange(batch, device=device).reshape(-1, 1, 1, 1, 1)
    is_pad = (y >= height) | (x >= width)
    index = torch.where(is_pad, batch * height * width, (image * height + y) * width + x)

    padded = torch.compiler.is_exporting() or height % window != 0 or width % window != 0
    groups = None
    if arrangement == "shifted" or (hide_pads and padded):
        groups = 2 * wrapped_y + wrapped_x + (4 * is_pad.long() if hide_pads else 0)
        groups = groups.expand_as(index).reshape(-1, window * window).to(torch.uint8)
    # Swin's weights were trained with a penalty of 100, not an infinite one.
    penalty = -torch.inf if hide_pads else -100.0
    return Layout(index.reshape(-1, window * window), groups, penalty, padded)


# A layout first made under inference mode must still serve a later training step.
_cached_layout = lru_cache(maxsize=64)(torch.inference_mode(False)(_layout))


def bias_rows(window: int) -> Tensor:
    """(slots, slots): the row of the relative position bias table for each query and key."""
    slots = torch.arange(window * window)
    place = slots // window * (2 * window - 1) + slots % window
    return place[:, None] - place + 2 * window * (window - 1)
