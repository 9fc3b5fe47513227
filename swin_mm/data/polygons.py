"""Masks as polygons of few corners, all of which lie on the pixel grid."""

from collections.abc import Iterator

import numpy as np
import shapely

from swin_mm.ops.rle import MaskCrop, crop_of

MIN_IOU = 0.95  # of an object's or a class's polygons with its mask
_TOLERANCES = 8, 4, 2.5, 1.5, 1, 0.75  # in pixels, tried in turn before the exact outline


def outlines(crop: MaskCrop) -> list[np.ndarray]:
    """An (n, 2) ring for each part of a mask. A cut of no width leads to each hole."""
    exact = _exact(crop)
    limit = exact.area**0.5 / 30  # a coarser one could meet the IoU and still look wrong
    tries = (exact.simplify(step) for step in _TOLERANCES if step <= max(limit, 1))
    return list(_rings(next((one for one in tries if _iou(one, exact) >= MIN_IOU), exact)))


def region_outlines(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The label and ring of each region of a label map. Neighbours keep one border."""
    present = np.unique(labels).tolist()
    shapes = exact = [_exact(crop_of(labels == label)) for label in present]
    # Neighbours must share every corner, so each step of the grid is made one.
    stepped = shapely.transform(shapely.segmentize(exact, 1), np.round)
    for step in _TOLERANCES[1:]:
        simple = shapely.coverage_simplify(stepped, step, simplify_boundary=False)
        if min(map(_iou, simple, exact, strict=True)) >= MIN_IOU:
            shapes = shapely.simplify(simple, 0)
            break
    for label, shape in zip(present, shapes, strict=True):
        yield from ((label, ring) for ring in _rings(shape))


def joined(rings: list[np.ndarray]) -> np.ndarray:
    """One ring that goes out to each of the others, round it, and back the same way."""
    from scipy.spatial import KDTree

    first, *others = rings
    if not others:
        return first
    tree, visits = KDTree(first), []
    for ring in others:
        distances, nearest = tree.query(ring)
        ring, at = np.roll(ring, -distances.argmin(), axis=0), nearest[distances.argmin()]
        visits.append((at + 1, np.vstack([ring, ring[:1], first[at]])))
    places = np.repeat([at for at, _ in visits], [len(path) for _, path in visits])
    return np.insert(first, places, np.vstack([path for _, path in visits]), axis=0)


def _exact(crop: MaskCrop) -> shapely.Geometry:
    """The union of each row's runs of pixels."""
    padded = np.pad(crop.pixels, ((0, 0), (1, 1)))
    y, x = np.add(np.nonzero(padded[:, 1:] != padded[:, :-1]), [[crop.top], [crop.left]])
    return shapely.union_all(shapely.box(x[::2], y[::2], x[1::2], y[::2] + 1)).simplify(0)


def _iou(first: shapely.Geometry, second: shapely.Geometry) -> float:
    if not first.is_valid:
        return 0
    shared = first.intersection(second).area
    return shared / max(first.area + second.area - shared, 1e-9)


def _rings(shape: shapely.Geometry) -> Iterator[np.ndarray]:
    for part in shapely.get_parts(shapely.orient_polygons(shape)):  # holes run the other way
        yield joined([shapely.get_coordinates(r)[:-1].astype(int) for r in shapely.get_rings(part)])
