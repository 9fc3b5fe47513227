"""The scale at which a model sees the images: resized whole, or in tiles."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_mm.data import IGNORE, DatasetInfo, Sample
from swin_mm.data.crops import cells_of, epoch_of_cells
from swin_mm.errors import UserError
from swin_mm.inference.tiling.grid import check_tile
from swin_mm.log import log

type Step = dict[str, Any]

_CROWD = 64  # objects in an image, which is half of the RoIs that can be positive
_SMALL, _AMPLE = 12, 24  # pixels across the smaller objects: too few to find them; enough
_THIN = 6  # pixels across a class's regions
_MOST_SHRINKING = 8


@dataclass(frozen=True)
class Scale:
    size: int  # the side of a training crop, as the network sees it
    limits: tuple[int, int] | None = None  # of a resized image's longer and shorter side
    tile: int | None = None  # or else the side of a tile, in the image's pixels

    @property
    def zoom(self) -> float | None:
        return self.tile and self.size / self.tile

    @property
    def steps(self) -> list[Step]:
        """Those of the test pipeline."""
        if self.zoom == 1:
            return []
        how = dict(scale_factor=self.zoom) if self.tile else dict(scale=self.limits)
        return [dict(type="Resize", **how, keep_ratio=True)]

    def items(self, samples: list[Sample]) -> int:
        """How many crops make an epoch."""
        return len(epoch_of_cells(samples, self.tile) if self.tile else samples)

    def objects(self, data: DatasetInfo) -> tuple[np.ndarray, float, int]:
        """The training objects' sides at this scale, and the usual and the most in a crop."""
        images = data.splits["train"]
        sides = [_sides(one) * (self.zoom or self.size / max(one.size)) for one in images]
        counts = [
            [n for one in split for _, n, _ in cells_of(one, self.tile or max(one.size))]
            for split in (images, *data.splits.values())
        ]
        return np.concatenate(sides), float(np.mean(counts[0])), max(map(max, counts))

    def can_halve(self, data: DatasetInfo, sides: np.ndarray, usual: float) -> bool:
        """Whether four images at half their size make a fair example, given their `objects`.

        Those must stay large and few enough. And at a fixed magnification, where a class keeps its
        size, half-size objects would never be met again.
        """
        if self.tile or not sides.size or 4 * usual > _CROWD:
            return False
        labels = np.array([one.label for image in data.splits["train"] for one in image.objects])
        medians = {label: np.median(sides[labels == label]) for label in np.unique(labels)}
        low, high = np.percentile(sides / [medians[label] for label in labels], [25, 75])
        return bool(high > 1.5 * low and np.percentile(sides, 25) >= _AMPLE * 2 / 3)


def choose_scale(data: DatasetInfo, size: int | None, tile: int | str | None) -> Scale:
    """Follow `--size` and `--tile` or, with neither, the sizes of the images and objects."""
    check_tile(tile)
    if isinstance(tile, int):
        if size and size > tile and data.task == "semantic":
            raise UserError("a segmentor's tiles are not enlarged; lower --size to --tile")
        return Scale(size or tile, tile=tile)
    is_semantic, images = data.task == "semantic", data.splits["train"]
    sides = [(min if is_semantic else max)(image.size) for image in images]
    # The images' own size, so that nothing is enlarged in vain.
    own = int(np.clip(round(float(np.median(sides)) / 32) * 32, 256, 512 if is_semantic else 1024))
    crop = size or own
    # A segmentor crops from images at up to 1.5 times that: thin objects need the pixels.
    side = int(np.clip(np.median(sides), crop, 1.5 * crop)) if is_semantic else crop
    resized = Scale(crop, (4 * side if is_semantic else side, side))
    if size or tile:
        return resized
    choose = _tiles_for_regions if is_semantic else _tiles_for_objects
    if not (choice := choose(data, side / np.array(sides))):
        which = "shorter" if is_semantic else "longer"
        log(f"Images are resized to a {which} side of {side} pixels; see --size and --tile")
        return resized
    scale, reason = choice
    zoom = "the images' own resolution" if scale.zoom == 1 else f"{scale.zoom:.2g} times their size"
    log(f"Images are cut into tiles of {scale.tile} pixels at {zoom}, since {reason}; see --tile")
    return scale


def _sides(image: Sample) -> np.ndarray:
    boxes = np.reshape([one.box for one in image.objects], (-1, 4))
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def _tiles(size: int, zoom: float) -> Scale:
    return Scale(size, tile=size if 0.8 < zoom < 1.25 else 32 * math.ceil(size / zoom / 32))


def _tiles_for_objects(data: DatasetInfo, factors: np.ndarray) -> tuple[Scale, str] | None:
    """`factors` are what resizing would do to each image."""
    images = data.splits["train"]
    sides = list(map(_sides, images))
    resized = np.percentile(np.concatenate([*map(np.multiply, sides, factors, strict=True)]), 25)
    small, large = np.percentile(np.concatenate(sides), [25, 95])
    count, factor = sum(map(len, sides)), float(np.median(factors))
    if resized < _AMPLE * 2 / 3 and factor < 0.7:
        reason = f"resizing would leave a quarter of the objects under {resized:.2g} pixels"
    elif count > _CROWD * len(images) and max(max(one.size) for one in images) > 384:
        reason = f"an image holds {count / len(images):,.0f} objects"
    else:
        return None
    zoom = np.clip(np.clip(1, _SMALL / small, _AMPLE / small), min(factor, 1), 2)
    # A tile holds a few dozen objects, and its overlap with the next one a large object.
    area = sum(one.width * one.height for one in images) / count * zoom**2
    size = max(min(math.sqrt(_CROWD / 2 * area), 512), 6 * large * zoom)
    return _tiles(int(np.clip(round(size / 64) * 64, 256, 1024)), zoom), reason


def _tiles_for_regions(data: DatasetInfo, factors: np.ndarray) -> tuple[Scale, str] | None:
    if (factor := float(np.median(factors))) > 0.7:
        return None
    images, areas, borders = data.splits["train"], np.zeros(256), np.zeros(256)
    for image in images[:: -(-len(images) // 8)]:
        labels = data.label_map(image)
        for lines in (labels[:: len(labels) // 256 + 1], labels.T[:: labels.shape[1] // 256 + 1]):
            areas += np.bincount(lines.ravel(), minlength=256)
            borders += np.bincount(lines[np.diff(lines, prepend=IGNORE) != 0], minlength=256)
    widths = (areas / np.maximum(borders, 1))[:IGNORE]  # the mean run of each class
    width = np.percentile(widths[widths > 0], 25, method="lower") if widths.any() else np.inf
    if width * factor < _THIN:
        reason = f"resizing would leave some classes {width * factor:.2g} pixels wide"
    elif factor < 1 / _MOST_SHRINKING:
        reason = f"resizing would shrink them {1 / factor:.0f} times"
    else:
        return None
    return _tiles(512, float(np.clip(2 * _THIN / width, 1 / 4, 1))), reason
