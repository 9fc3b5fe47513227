"""A small generated dataset: overlapping shapes on a cluttered ground, as COCO JSON."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks

# Each outline's distance from its centre, at evenly spaced angles.
_OUTLINES = {"disc": [1.0] * 40, "triangle": [1.15] * 3, "star": [1.15, 0.6] * 5}
_SIDE = 192


def write_shapes(root: Path, counts: dict[str, int]) -> None:
    """Write `counts[split]` images and their labels into each `root`/split, the same every time."""
    random = np.random.default_rng(0)
    categories = [dict(id=i + 1, name=name) for i, name in enumerate(_OUTLINES)]
    for split, count in counts.items():
        (root / split).mkdir(parents=True, exist_ok=True)
        images: list[dict] = []
        annotations: list[dict] = []
        for number in range(1, count + 1):
            image, objects = _scene(random)
            name = f"{split}_{number:03}.png"
            image.save(root / split / name)
            images.append(dict(id=number, file_name=name, width=_SIDE, height=_SIDE))
            for label, mask in objects:
                rle = coco_masks.encode(np.asfortranarray(mask, np.uint8))
                annotations.append(
                    dict(
                        id=len(annotations) + 1,
                        image_id=number,
                        category_id=label + 1,
                        bbox=coco_masks.toBbox(rle).tolist(),
                        segmentation=rle | dict(counts=rle["counts"].decode()),
                        area=int(mask.sum()),
                        iscrowd=0,
                    )
                )
        labels = dict(images=images, annotations=annotations, categories=categories)
        (root / split / "annotations.json").write_text(json.dumps(labels))


def _scene(random: np.random.Generator) -> tuple[Image.Image, list[tuple[int, np.ndarray]]]:
    """An image, and each shape's label and visible pixels. Colour says nothing of the class."""
    blots = Image.fromarray(random.integers(20, 110, (5, 5, 3), np.uint8))
    image = blots.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    owners = Image.new("L", image.size)  # which shape shows at each pixel, from 1
    labels: list[int] = []
    placed = np.empty((0, 3))  # x, y, radius
    for _ in range(8):
        radius = random.uniform(0.09, 0.2) * _SIDE
        centre = random.uniform(radius, _SIDE - radius, 2)
        gaps = np.linalg.norm(placed[:, :2] - centre, axis=1) / (placed[:, 2] + radius)
        if len(labels) == 4 or (gaps < 0.8).any():
            continue
        labels.append(int(random.integers(len(_OUTLINES))))
        placed = np.vstack([placed, [*centre, radius]])
        distances = radius * np.array(list(_OUTLINES.values())[labels[-1]])
        turns = np.arange(len(distances)) / len(distances) + random.random()
        corners = complex(*centre) + distances * np.exp(2j * np.pi * turns)
        outline = [(corner.real, corner.imag) for corner in corners]
        ImageDraw.Draw(image).polygon(outline, tuple(random.integers(110, 256, 3).tolist()))
        ImageDraw.Draw(owners).polygon(outline, len(labels))
    noisy = np.clip(np.asarray(image) + random.normal(0, 6, (_SIDE, _SIDE, 3)), 0, 255)
    objects = [(label, np.asarray(owners) == i + 1) for i, label in enumerate(labels)]
    return Image.fromarray(noisy.astype(np.uint8)), objects
