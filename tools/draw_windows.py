"""Draw the three window layouts, from the index maps that the backbones compute with."""

import argparse
import colorsys
from pathlib import Path
from typing import get_args

import torch

from swin_mm.ops.windows import Arrangement, window_layout

CELL, GAP, TOP = 22, 28, 50  # pixels
CAPTIONS = {
    "regular": "even blocks of both backbones",
    "shifted": "Swin's odd blocks",
    "shuffled": "Shuffle's odd blocks",
}


def panel(arrangement: Arrangement, side: int, window: int) -> list[str]:
    """Each token in its window's colour; dots mark what the top-left token attends to."""
    layout = window_layout(
        (1, side, side), window, arrangement, hide_pads=True, device=torch.device("cpu")
    )
    groups = torch.zeros_like(layout.index) if layout.groups is None else layout.groups
    seen = layout.index[
        (layout.index == 0).any(1, keepdim=True) & (groups == groups[layout.index == 0])
    ]
    shapes = [
        f'<text y="-26" font-size="16" font-weight="bold">{arrangement.capitalize()}</text>',
        f'<text y="-9" font-size="13">{CAPTIONS[arrangement]}</text>',
    ]
    for number, tokens in enumerate(layout.index):
        rgb = colorsys.hls_to_rgb(number * 0.382 % 1, 0.82 - 0.09 * (number % 3), 0.65)
        colour = bytes(round(255 * value) for value in rgb).hex()
        for token in tokens[tokens < side * side].tolist():
            x, y = token % side * CELL, token // side * CELL
            size = f'width="{CELL - 1}" height="{CELL - 1}"'
            shapes.append(f'<rect x="{x}" y="{y}" {size} fill="#{colour}"/>')
            if token in seen:
                shapes.append(f'<circle cx="{x + CELL // 2}" cy="{y + CELL // 2}" r="4"/>')
    return shapes


def draw(side: int = 12, window: int = 4) -> str:
    step = side * CELL + GAP
    size = f'width="{3 * step + GAP}" height="{TOP + step}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">',
        f'<rect {size} fill="white"/>',
    ]
    for i, arrangement in enumerate(get_args(Arrangement)):
        shapes = "".join(panel(arrangement, side, window))
        lines.append(f'<g transform="translate({GAP + i * step} {TOP})">{shapes}</g>')
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the SVG file to write")
    parser.parse_args().out.write_text(draw())
