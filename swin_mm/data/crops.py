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
from typing import Any, NamedTuple

import cv2
import numpy as np

from swin_mm.data import geometry
from swin_mm.data.bands import Pixels, for_model
from swin_mm.data.geometry import Size, Window
from swin_mm.data.images import load_image, nodata_of, read_pixels
from swin_mm.data.info import IGNORE, Sample
from swin_mm.files import atomic_write, digest
from swin_mm.ops.rle import MaskCrop
from swin_mm.registry import TRANSFORMS

type _Object = tuple[dict[str, Any], np.ndarray, MaskCrop | None]  # instance, box, mask

_LEAST_MOSAIC, _LEAST_ZOOM = 16, 0.35  # pixels a side; a part's share of the usual scale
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


class _Piece(NamedTuple):
    """The `window` of an item's image that fills a `place` of the crop."""

    item: dict[str, Any]
    window: Window
    place: Window

    @property
    def shape(self) -> Size:
        return self.place[3] - self.place[1], self.place[2] - self.place[0]


@TRANSFORMS.register_module()
class LoadCrop:
    """A random square of an image at a random scale, with its labels, for our two datasets.

    The scale is `zoom`, or what makes the longer side `size`, times a draw from `ratio_range`.
    An item of a dataset with `tile` is centred in its cell. A share `mosaic` of the crops join
    four images, each shrunk to about fill its part.
    """

    def __init__(
        self,
        size: int,
        zoom: float | None = None,
        ratio_range: tuple[float, float] = (1, 1),
        with_mask: bool = False,
        bands: Mapping[str, Any] | None = None,
        mosaic: float = 0.0,
    ) -> None:
        self.size, self.zoom, self.ratio_range = size, zoom, ratio_range
        self.with_mask, self.bands, self.mosaic = with_mask, bands, mosaic
        self._decoded = _Decoded() if zoom else None

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        zoom = self._draw_zoom(results)
        window = self._draw_window(results, round(self.size / zoom))
        sides = np.subtract(window[2:], window[:2])
        width, height = (sides * zoom).round().astype(int).clip(1, self.size).tolist()
        pieces = [_Piece(results, window, (0, 0, width, height))]
        if self.mosaic and min(width, height) >= _LEAST_MOSAIC and np.random.rand() < self.mosaic:
            pieces = list(self._quarters(results, width, height))

        parts = [cv2.resize(self._pixels(*one[:2]), one.shape[::-1]) for one in pieces]
        results.update(img=_joined(parts), img_shape=(height, width))
        results["ori_shape"] = results["height"], results["width"]
        results["scale_factor"] = width / sides[0], height / sides[1]
        if "description" in results:
            parts = [geometry.resize(self._label_map(*one[:2]), one.shape) for one in pieces]
            results["gt_seg_map"] = relabel(_joined(parts), results.pop("labels"))
            results["seg_fields"].append("gt_seg_map")
        else:
            objects = [found for one in pieces for found in self._objects(one)]
            results.update(self._as_mmdets(objects, (height, width)))
        return results

    def _draw_zoom(self, item: dict[str, Any]) -> float:
        fitting = self.size / max(item["width"], item["height"])
        return (self.zoom or fitting) * np.random.uniform(*self.ratio_range)

    def _draw_window(self, item: dict[str, Any], sides: Any) -> Window:
        """Of `sides`, or as much of that as the image has."""
        whole = item["width"], item["height"]
        sides = np.clip(sides, 1, whole).astype(int)
        if cell := item.get("cell"):
            sides = sides.clip(max=2 * _REACH * self.size / (self.zoom or 1)).astype(int)
            start = (np.random.uniform(cell[:2], cell[2:]) - sides / 2).clip(0, whole - sides)
        else:
            start = np.random.randint(whole - sides + 1)
        left, top = start.astype(int).tolist()
        return left, top, left + int(sides[0]), top + int(sides[1])

    def _quarters(self, first: dict[str, Any], width: int, height: int) -> Iterator[_Piece]:
        """In reading order, around a random point."""
        x, y = (round(side * np.random.uniform(0.3, 0.7)) for side in (width, height))
        places = (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)
        items = first, *(first["draw_item"]() for _ in places[1:])
        for item, place in zip(items, places, strict=True):
            sides = np.subtract(place[2:], place[:2])
            filling = max(sides / (item["width"], item["height"]))
            zoom = max(_LEAST_ZOOM * self._draw_zoom(item), filling)
            yield _Piece(item, self._draw_window(item, (sides / zoom).round()), place)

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

    def _objects(self, piece: _Piece) -> Iterator[_Object]:
        """Those of which it shows over a pixel each way, in the crop's coordinates."""
        (item, window, (left, top, *_)), shape = piece, piece.shape
        instances, size = item.pop("instances"), (item["height"], item["width"])
        zoom = np.divide(shape[::-1], np.subtract(window[2:], window[:2])).tolist()
        corners = np.reshape([one["bbox"] for one in instances], (-1, 4))
        whole = (corners - window[:2] * 2) * (zoom * 2)
        boxes, crops = whole.clip(0, shape[::-1] * 2), {}
        for i in np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1) & self.with_mask):
            crop = geometry.crop_resized(instances[i]["mask"], size, window, shape)
            if (boxes[i] != whole[i]).any() or not crop.pixels.any():
                boxes[i] = crop.box
            crops[i] = MaskCrop(crop.left + left, crop.top + top, crop.pixels)
        for i in np.flatnonzero((boxes[:, 2:] - boxes[:, :2] > 1).all(axis=1)):
            yield instances[i], boxes[i] + (left, top) * 2, crops.get(i)

    def _as_mmdets(self, objects: list[_Object], shape: Size) -> dict[str, Any]:
        instances, boxes, crops = zip(*objects, strict=True) if objects else ((), (), ())
        found: dict[str, Any] = {
            "gt_bboxes": np.array(boxes, np.float32).reshape(-1, 4),
            "gt_bboxes_labels": np.array([one["bbox_label"] for one in instances], np.int64),
            "gt_ignore_flags": np.array([one["ignore_flag"] for one in instances], bool),
        }
        if self.with_mask:
            from mmdet.structures.mask import BitmapMasks

            found["gt_masks"] = masks = BitmapMasks([], *shape)
            masks.masks = np.zeros((len(objects), *shape), np.uint8)  # free until touched
            for mask, crop in zip(masks.masks, crops, strict=True):
                crop.region(mask)[:] = crop.pixels
        return found


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """One part as it is, or four in reading order."""
    return np.vstack([np.hstack(row) for row in (parts[:2], parts[2:]) if row])
