"""Boxes, polygons and run-length masks."""

import cmath
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from hotcoco import mask as coco_mask
from PIL import Image

from swin_mm.data.images import MAX_PIXELS, exif_transpose
from swin_mm.ops.rle import MaskCrop, decode_mask

Box = tuple[float, float, float, float]  # x1, y1, x2, y2
Window = tuple[int, int, int, int]  # left, top, right, bottom
Size = tuple[int, int]  # height, width
Rle = dict[str, Any]  # COCO's compressed form, with text counts
Mask = list[array] | Rle  # polygons are flat arrays of x, y; lists of floats take four times more


class Frame(NamedTuple):
    """How the pixels that were labelled lie on the upright image."""

    source: tuple[float, float]  # height and width in the labels' units
    orientation: int
    target: Size

    @property
    def is_identity(self) -> bool:
        return self.orientation == 1 and self.source == self.target

    def points(self, flat: Sequence[float]) -> array:
        (height, width), orientation = self.source, self.orientation
        x, y = np.reshape(flat, (-1, 2)).T
        if orientation > 4:
            x, y, height, width = y, x, width, height
        x = width - x if orientation in (2, 3, 6, 7) else x
        y = height - y if orientation in (3, 4, 7, 8) else y
        moved = np.stack([x * (self.target[1] / width), y * (self.target[0] / height)], axis=1)
        return array("d", moved.tobytes())

    def box(self, box: Box) -> Box:
        x1, y1, x2, y2 = self.points(box)
        return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)

    def mask(self, mask: Mask) -> Mask:
        if isinstance(mask, list):
            return [self.points(polygon) for polygon in mask]
        return encode(resize(exif_transpose(decode(mask), self.orientation), self.target))


def resize(labels: np.ndarray, size: Size) -> np.ndarray:
    """Nearest-neighbour resize of a uint8 map."""
    if labels.shape == size:
        return np.ascontiguousarray(labels)
    return np.array(Image.fromarray(labels).resize(size[::-1], Image.Resampling.NEAREST))


def inside(image: Any, window: Sequence[int]) -> Any:
    return image[window[1] : window[3], window[0] : window[2]]


def box_polygon(box: Box) -> Mask:
    x1, y1, x2, y2 = box
    return [array("d", (x1, y1, x2, y1, x2, y2, x1, y2))]


def turned(box: Box, degrees: float) -> Mask:
    """The corners of a box that is turned clockwise about its centre."""
    near, far = complex(*box[:2]), complex(*box[2:])
    centre, half, turn = (near + far) / 2, (far - near) / 2, cmath.rect(1, math.radians(degrees))
    corners = (centre + turn * z for z in (-half, half.conjugate(), half, -half.conjugate()))
    return [array("d", (round(value, 6) for z in corners for value in (z.real, z.imag)))]


def as_polygon(points: Any) -> array | None:
    """Flat numbers or x, y pairs as a polygon; None unless they are three or more finite points."""
    try:
        polygon = (
            points if isinstance(points, array) else array("d", np.ravel(points).astype(float))
        )
    except TypeError, ValueError, OverflowError:
        return None
    is_valid = len(polygon) >= 6 and len(polygon) % 2 == 0 and math.isfinite(sum(polygon))
    return polygon if is_valid else None


def as_rle(value: dict[str, Any]) -> Rle | None:
    """Either kind of COCO RLE in the compressed form; None if its runs do not fit its size."""
    try:
        height, width = (int(float(side)) for side in value["size"])
        runs, total = value["counts"], height * width
        if isinstance(runs, list):
            runs = [int(float(run)) for run in runs]
        if not 0 < total <= MAX_PIXELS or (isinstance(runs, list) and sum(runs) != total):
            return None
        pair = [{"size": [height, width], "counts": counts} for counts in (runs, [0, total])]
        rle = with_text(coco_mask.merge(pair, intersect=True))
        # Text that was cut short comes back longer, filled up to its size.
        return rle if isinstance(runs, list) or len(rle["counts"]) <= len(runs) else None
    except KeyError, TypeError, ValueError, OverflowError:
        return None


def extent(mask: Mask) -> Box:
    if isinstance(mask, dict):
        x, y, width, height = coco_mask.to_bbox(mask).tolist()
        return x, y, x + width, y + height
    flat = (mask[0] if len(mask) == 1 else sum(mask, array("d"))).tolist()
    xs, ys = sorted(flat[0::2]), sorted(flat[1::2])  # quicker than min and max
    return xs[0], ys[0], xs[-1], ys[-1]


def to_rle(mask: Mask, size: Size) -> Rle:
    if isinstance(mask, dict):
        return mask
    return with_text(coco_mask.merge([coco_mask.fr_poly(part, *size) for part in mask]))


def mask_area(mask: Mask, size: Size) -> int:
    return int(coco_mask.area(to_rle(mask, size)))


def union(masks: Sequence[Mask], size: Size) -> Mask:
    if all(isinstance(mask, list) for mask in masks):
        return [polygon for mask in masks if isinstance(mask, list) for polygon in mask]
    return with_text(coco_mask.merge([to_rle(mask, size) for mask in masks]))


def without(mask: Mask, hole: Mask, size: Size) -> Mask:
    """`mask` less the pixels of `hole`; unchanged if they share none."""
    pair = [to_rle(mask, size), to_rle(hole, size)]
    if not coco_mask.area(coco_mask.merge(pair, intersect=True)):
        return mask
    return encode(decode(pair[0]) > decode(pair[1]))


def crop(mask: Mask, size: Size) -> MaskCrop:
    """A mask's pixels, in time that follows its own extent and not the image's."""
    if isinstance(mask, dict):
        return decode_mask(mask)
    x1, y1, x2, y2 = extent(mask)
    left, top = max(int(x1) - 1, 0), max(int(y1) - 1, 0)
    own = min(int(y2) + 2, size[0]) - top, min(int(x2) + 2, size[1]) - left
    if min(own) <= 0:
        return MaskCrop(0, 0, np.zeros((0, 0), bool))
    return MaskCrop(left, top, decode(to_rle(_moved(mask, left, top), own)).view(bool))


def crop_resized(mask: Mask, size: Size, window: Window, target: Size) -> MaskCrop:
    """`crop` of a mask as it lies in a window of its image, once that is resized to `target`."""
    zoom = np.divide(target[::-1], np.subtract(window[2:], window[:2]))
    if isinstance(mask, list):
        return crop(_moved(mask, *window[:2], zoom), target)
    left, top, pixels = own = decode_mask(mask).within(window)
    if not pixels.size or (zoom == 1).all():
        return own
    corner = np.multiply((left, top), zoom)
    start = corner.astype(int)
    stop = np.ceil(corner + pixels.shape[::-1] * zoom).astype(int).clip(start + 1, target[::-1])
    matrix = np.column_stack([np.diag(zoom), corner - start + (zoom - 1) / 2])
    shares = cv2.warpAffine(pixels * np.uint8(255), matrix, (stop - start).tolist())
    return MaskCrop(int(start[0]), int(start[1]), shares > 127)


def _moved(polygons: list[array], left: int, top: int, zoom: Any = 1) -> list[array]:
    parts = ((np.reshape(part, (-1, 2)) - (left, top)) * zoom for part in polygons)
    return [array("d", part.tobytes()) for part in parts]


def unhidden(layers: Sequence[tuple[int, MaskCrop]], size: Size) -> list[tuple[int, MaskCrop]]:
    """The layers for `paint`, with those that later ones would wholly hide moved to the top."""
    covered, is_hidden = np.zeros(size, bool), {}
    for i, (_, mask) in reversed([*enumerate(layers)]):
        is_hidden[i] = not (mask.pixels > mask.region(covered)).any()
        mask.region(covered)[mask.pixels] = True
    order = [i for i in range(len(layers)) if not is_hidden[i]]
    return [layers[i] for i in order + [i for i, hidden in is_hidden.items() if hidden]]


def decode(rle: Rle) -> np.ndarray:
    return coco_mask.decode(rle)


def encode(pixels: np.ndarray) -> Rle:
    return with_text(coco_mask.encode(pixels))


def paint(layers: Iterable[tuple[int, MaskCrop]], size: Size, ground: int) -> np.ndarray:
    """A label map of (label, mask) layers, the last on top."""
    labels = np.full(size, ground, np.uint8)
    for label, mask in layers:
        np.copyto(mask.region(labels), label, where=mask.pixels)
    return labels


def with_text(rle: Rle) -> Rle:
    counts = rle["counts"]
    return {"size": rle["size"], "counts": counts.decode() if isinstance(counts, bytes) else counts}
