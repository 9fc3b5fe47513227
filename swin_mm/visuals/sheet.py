"""A sheet of a dataset's samples with their labels drawn, as training will see them."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from swin_mm.data import DatasetInfo, Sample
from swin_mm.data.signature import refuse_unsigned, save_signed
from swin_mm.errors import UserError
from swin_mm.visuals.overlay import MIN_SIDE, draw_instances, draw_label_map, font_of
from swin_mm.visuals.thumbnails import Thumbnail

COLUMNS = 4
ROWS = {"train": 2, "val": 1, "test": 1}
_GAP, _CAPTION = 12, 22


def save_sheet(description: DatasetInfo, out_dir: str | os.PathLike[str]) -> Path:
    """Write `samples.png` in `out_dir`, and return its path."""
    out = Path(out_dir).expanduser()
    refuse_unsigned(out / "samples.png", "--out")
    rows = []
    for split, samples in description.splits.items():
        chosen = choose_samples(samples, COLUMNS * ROWS[split])
        tiles = [_tile(description, sample, split) for sample in chosen]
        rows += [tiles[start : start + COLUMNS] for start in range(0, len(tiles), COLUMNS)]
    if not rows:
        raise UserError(f"{description.root} has no sample to draw.")

    heights = [max(tile.height for tile in row) + _GAP for row in rows]
    step = max(tile.width for row in rows for tile in row) + _GAP
    sheet = Image.new("RGB", (step * max(map(len, rows)) + _GAP, sum(heights) + _GAP), "white")
    for i, row in enumerate(rows):
        for j, tile in enumerate(row):
            sheet.paste(tile, (_GAP + j * step, _GAP + sum(heights[:i])))
    save_signed(sheet, out / "samples.png")
    return out / "samples.png"


def choose_samples(samples: list[Sample], count: int) -> list[Sample]:
    """Samples that show as many classes as they can, then ones spread over the split."""
    chosen: dict[int, None] = {}
    labels = [sample.labels for sample in samples]
    frequency = Counter(label for own in labels for label in own)
    while frequency and len(chosen) < count:
        best = max(range(len(samples)), key=lambda i: len(labels[i] & frequency.keys()))
        chosen[best] = None
        for label in labels[best]:
            del frequency[label]
    spread = np.linspace(0, len(samples) - 1, count).round().astype(int).tolist()
    return [samples[i] for i in sorted(list(chosen | dict.fromkeys(spread))[:count])]


def _tile(description: DatasetInfo, sample: Sample, split: str) -> Image.Image:
    small = Thumbnail(sample.path, sample.part and sample.part[0])
    classes, palette = description.classes, description.palette
    if description.task == "semantic":
        labels = description.label_map(sample)
        picture = draw_label_map(small.pixels, labels, classes, palette=palette)
    else:
        picture = draw_instances(
            small.pixels,
            small.boxes([instance.box for instance in sample.instances]),
            [len(classes) if instance.crowd else instance.label for instance in sample.instances],
            [*classes, "(ignored)"],
            masks=small.masks([instance.mask for instance in sample.instances]),
        )

    tile = Image.new("RGB", (max(picture.width, MIN_SIDE), picture.height + _CAPTION), "white")
    tile.paste(picture, (0, _CAPTION))
    name = " ".join(sample.path.name.split())
    name = name if len(name) <= 44 else f"{name[:28]}…{name[-14:]}"
    ImageDraw.Draw(tile).text((0, 2), f"{split}: {name}", "black", font_of(14))
    return tile
