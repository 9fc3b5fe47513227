"""Training crops, in memory that follows the crop and not the image or all of its masks."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from swin_mm.data import geometry
from swin_mm.data.bands import Pixels, for_model
from swin_mm.data.geometry import Size, Window
from swin_mm.data.images import load_image, nodata_of, read_pixels
from swin_mm.data.info import IGNORE, Sample
from swin_mm.files import atomic_write, digest
from swin_mm.registry import TRANSFORMS

_REACH = 2  # tiles beyond its cell that a crop may show
_OCCUPIED = 1 / 3  # the least share of an epoch's cells that hold an object
_CACHED_PIXELS, _CACHED_BYTES = 2_000_000, 32 << 30  # the least of an image; the most in all


def cells_of(sample: Sample, tile: int) -> Iterator[tuple[Window, int, np.ndarray]]:
    """About one cell for each tile of area, its number of objects, and the instances near it."""
    count = math.ceil(sample.width * sample.height / tile**2)
    columns = min(max(round(sample.width / tile), 1), count)
    rows = max(round(count / columns), round(sample.height / tile), 1)
    boxes = np.array([one.box for one in sample.instances]).reshape(-1, 4)
    centres, reach = (boxes[:, :2] + boxes[:, 2:]) / 2, _REACH * tile
    xs, ys = (
        np.linspace(0, n, k + 1).astype(int).tolist()
        for n, k in ((sample.width, columns), (sample.height, rows))
    )
    for top, bottom in pairwise(ys):
        row = np.flatnonzero((boxes[:, 3] > top - reach) & (boxes[:, 1] < bottom + reach))
        for left, right in pairwise(xs):
            near = row[(boxes[row, 2] > left - reach) & (boxes[row, 0] < right + reach)]
            own = (centres[near] >= (left, top)) & (centres[near] < (right, bottom))
            yield (left, top, right, bottom), int(own.all(axis=1).sum()), near


def epoch_of_cells(samples: Sequence[Sample], tile: int) -> list[tuple[int, Window, Sample]]:
    """Each cell's image, its place, and the sample with the instances near it.

    Where objects are sparse, the cells that hold them are repeated.
    """
    cells, occupied = [], []
    for index, sample in enumerate(samples):
        for cell, objects, near in cells_of(sample, tile):
            cells.append(
                (index, cell, replace(sample, instances=[sample.instances[i] for i in near]))
            )
            occupied += cells[-1:] * bool(objects)
    wanted = (len(cells) - len(occupied)) * _OCCUPIED / (1 - _OCCUPIED)
    return cells + occupied * max(round(wanted / max(len(occupied), 1)) - 1, 0)


def relabel(label_map: np.ndarray, labels: Mapping[int, int]) -> np.ndarray:
    """From the data's labels to the model's."""
    return cv2.LUT(label_map, np.array([labels.get(n, IGNORE) for n in range(256)], np.uint8))


class _Decoded:
    """Large images, decoded once for all of their crops and all workers, on a temporary disk."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="swin_mm-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def get(self, path: Path, kind: Any, decode: Callable[[], np.ndarray]) -> np.ndarray:
        stored = self.folder / digest(repr((path, kind, os.stat(path).st_mtime_ns)).encode())
        if stored.exists():
            return np.load(stored, mmap_mode="r")
        values, used = decode(), sum(one.stat().st_size for one in self.folder.glob("[!.]*"))
        room = min(_CACHED_BYTES, (shutil.disk_usage(self.folder).free + used) / 2) - used
        if values.nbytes < room:
            own = stored.with_name(f".{os.getpid()}")  # two workers may have decoded it at once
            with atomic_write(own) as file:
                np.save(file, values)
            own.replace(stored)
        return values


@TRANSFORMS.register_module()
class LoadCrop:
    """A random square of an image at a random scale, with its labels, for our two datasets.

    The scale is `zoom`, or what makes the longer side `size`, times a draw from `ratio_range`.
    An item of a dataset with `tile` is centred in its cell.
    """

    def __init__(
        self,
        size: int,
        zoom: float | None = None,
        ratio_range: tuple[float, float] = (1, 1),
        with_mask: bool = False,
        bands: Mapping[str, Any] | None = None,
    ) -> None:
        self.size, self.zoom, self.ratio_range = size, zoom, ratio_range
        self.with_mask, self.bands = with_mask, bands
        self._decoded = _Decoded() if zoom else None

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        size = results["height"], results["width"]
        zoom = (self.zoom or self.size / max(size)) * np.random.uniform(*self.ratio_range)
        sides = np.clip(round(self.size / zoom), 1, size[::-1])
        if cell := results.get("cell"):
            sides = sides.clip(max=2 * _REACH * self.size / (self.zoom or 1)).astype(int)
            start = (np.random.uniform(cell[:2], cell[2:]) - sides / 2).clip(0, size[::-1] - sides)
        else:
            start = np.random.randint(size[::-1] - sides + 1)
        window: Any = (*start.astype(int).tolist(), *(start.astype(int) + sides).tolist())
        width, height = (sides * zoom).round().astype(int).clip(1, self.size).tolist()

        image = cv2.resize(self._pixels(results, window), (width, height))
        results.update(img=image, img_shape=(height, width), ori_shape=size)
        results["scale_factor"] = width / sides[0], height / sides[1]
        if "description" in results:
            labels = geometry.resize(self._label_map(results, window), (height, width))
            results["gt_seg_map"] = relabel(labels, results.pop("labels"))
            results["seg_fields"].append("gt_seg_map")
        else:
            results.update(self._objects(results.pop("instances"), size, window, (height, width)))
        return results

    def _whole(self, results: dict[str, Any], path: Any, kind: Any, decode: Callable) -> np.ndarray:
        is_large = results["height"] * results["width"] > _CACHED_PIXELS
        return (
            self._decoded.get(Path(path), kind, decode) if self._decoded and is_large else decode()
        )

    def _pixels(self, results: dict[str, Any], window: Window) -> np.ndarray:
        path, (left, top, *_) = results["img_path"], results.get("region") or (0, 0)
        window = window[0] + left, window[1] + top, window[2] + left, window[3] + top
        if not self.bands:
            whole = self._whole(results, path, "rgb", lambda: load_image(path))
            return cv2.cvtColor(geometry.inside(whole, window), cv2.COLOR_RGB2BGR)
        whole = self._whole(results, path, "bands", lambda: read_pixels(path).values)
        return for_model(Pixels(geometry.inside(whole, window), path, nodata_of(path)), self.bands)

    def _label_map(self, results: dict[str, Any], window: Window) -> np.ndarray:
        data, sample = results.pop("description"), results.pop("sample")
        if not sample.mask_path:
            return data.label_map(sample, window)
        whole = self._whole(results, sample.mask_path, sample.part, lambda: data.label_map(sample))
        return np.ascontiguousarray(geometry.inside(whole, window))

    def _objects(
        self, instances: list[dict[str, Any]], size: Size, window: Window, target: Size
    ) -> dict[str, Any]:
        """mmdet's keys, for the objects of which the crop shows a pixel or more each way."""
        zoom = np.divide(target[::-1], np.subtract(window[2:], window[:2])).tolist()
        whole = (np.reshape([one["bbox"] for one in instances], (-1, 4)) - window[:2] * 2) * (
            zoom * 2
        )
        boxes, crops = whole.clip(0, target[::-1] * 2), {}
        for i in np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1) & self.with_mask):
            crops[i] = geometry.crop_resized(instances[i]["mask"], size, window, target)
            if (boxes[i] != whole[i]).any() or not crops[i].pixels.any():
                boxes[i] = crops[i].box
        kept = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] > 1).all(axis=1))
        found: dict[str, Any] = {
            "gt_bboxes": boxes[kept].astype(np.float32),
            "gt_bboxes_labels": np.array([instances[i]["bbox_label"] for i in kept], np.int64),
            "gt_ignore_flags": np.array([instances[i]["ignore_flag"] for i in kept], bool),
        }
        if self.with_mask:
            from mmdet.structures.mask import BitmapMasks

            found["gt_masks"] = masks = BitmapMasks([], *target)
            masks.masks = np.zeros((len(kept), *target), np.uint8)  # free until touched
            for mask, i in zip(masks.masks, kept, strict=True):
                crops[i].region(mask)[:] = crops[i].pixels
        return found
