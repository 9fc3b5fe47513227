"""The colour of each class, the same in every picture and report."""

import colorsys
from collections.abc import Sequence

import numpy as np

Palette = Sequence[Sequence[int]]
_FIRST_COLOURS = (
    "#2f7fff", "#ff8c1a", "#22c55e", "#f0304a", "#a855f7", "#ffe119", "#19d3e6", "#ff6ec7",
    "#9a6324", "#b6f03c", "#0f766e", "#d8c4ff", "#800020", "#ffd0a8", "#23238e", "#808000",
)  # fmt: skip


def class_colours(count: int, palette: Palette | None = None) -> np.ndarray:
    """One RGB colour per label, (count, 3) uint8: the dataset's palette if it covers every class.

    Otherwise a label's colour depends on its number alone, so it is the same in every picture.
    """
    if isinstance(palette, list | tuple) and len(palette) >= count:  # mmdet's may be a name
        return np.array(palette[:count], dtype=np.uint8).reshape(count, 3)
    colours = [list(bytes.fromhex(code[1:])) for code in _FIRST_COLOURS[:count]]
    for label in range(len(colours), count):
        # Golden-ratio steps keep any run of hues far apart.
        hsv = label * 0.618034 % 1, (0.9, 0.5)[label % 2], (1.0, 0.8, 0.6)[label % 3]
        colours.append([round(255 * channel) for channel in colorsys.hsv_to_rgb(*hsv)])
    return np.array(colours, dtype=np.uint8).reshape(count, 3)
