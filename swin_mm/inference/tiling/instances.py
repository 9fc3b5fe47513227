"""Detection in tiles: an object that several tiles see becomes one instance."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from swin_mm.inference.tiling.grid import Tile, overlap_of, tiles_of
from swin_mm.models.detector import Detections, LazyCrop
from swin_mm.ops.masks import MaskCrop

_SAME_OBJECT = 0.5  # IoU, within the area that both tiles see
_EDGE = 1 / 16  # of the overlap: a box this close to a tile's edge may go on beyond it


class _Piece(NamedTuple):
    """One tile's detection, in the whole image's coordinates."""

    tile: int
    box: np.ndarray
    score: float
    label: int
    crop: LazyCrop | None


def detect_in_tiles(
    detect: Callable[[Tile], Detections], size: tuple[int, int], side: int, nms_iou: float
) -> Detections:
    """Run `detect` on each tile, and merge what the tiles' edges cut or their overlaps repeat."""
    tiles: list[Tile] = []
    by_tile: list[list[_Piece]] = []
    for tile in tiles_of(size, side):
        found = detect(tile)
        by_tile.append(list(_pieces(found, tile, len(tiles))))
        tiles.append(tile)
    if len(tiles) == 1:
        return found

    # The part of each tile in which a box is surely whole. The image's own edges cut nothing.
    corners, margin = np.array(tiles, dtype=np.float64), overlap_of(side) * _EDGE
    inner = corners != (0, 0, *size[::-1])
    cores = corners + np.where(inner, margin, -np.inf) * (1, 1, -1, -1)
    merged = [
        piece for group in _groups(by_tile, corners) if (piece := _merge(group, corners, cores))
    ]

    boxes = np.array([piece.box for piece in merged], dtype=np.float32).reshape(-1, 4)
    scores = np.array([piece.score for piece in merged], dtype=np.float32)
    labels = np.array([piece.label for piece in merged], dtype=np.int64)
    kept = _suppress(boxes, scores, labels, nms_iou)
    crops = None if found.crops is None else [crop for i in kept if (crop := merged[i].crop)]
    return Detections(boxes[kept], scores[kept], labels[kept], crops)


def _ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(N, 4), (M, 4) -> (N, M)."""
    shared = _area(_intersect(first[:, None], second))
    return shared / (_area(first)[:, None] + _area(second) - shared).clip(1e-9)


def _pieces(found: Detections, tile: Tile, index: int) -> Iterator[_Piece]:
    for i, box in enumerate(found.boxes + np.array(tile[:2] * 2)):
        crop = None if found.crops is None else partial(_moved, found.crops[i], tile.left, tile.top)
        yield _Piece(index, box, float(found.scores[i]), int(found.labels[i]), crop)


def _groups(by_tile: list[list[_Piece]], corners: np.ndarray) -> list[list[_Piece]]:
    """Link pieces, best match first. A tile that saw two objects keeps them apart."""
    links: list[tuple[float, _Piece, _Piece]] = []
    for first, corner in enumerate(corners):
        shared = _intersect(corner, corners[:first])
        for second in np.flatnonzero(_area(shared)):
            links += _links(by_tile[first], by_tile[second], shared[second])
    group_of = {id(piece): [piece] for pieces in by_tile for piece in pieces}
    for _, one, other in sorted(links, key=lambda link: -link[0]):
        group, joining = group_of[id(one)], group_of[id(other)]
        if {piece.tile for piece in group}.isdisjoint(piece.tile for piece in joining):
            group += joining
            group_of.update((id(piece), group) for piece in joining)
    return list({id(group): group for group in group_of.values()}.values())


def _links(
    ones: list[_Piece], others: list[_Piece], shared: np.ndarray
) -> Iterator[tuple[float, _Piece, _Piece]]:
    """Pairs of one class that agree inside the `shared` box, by mask if they have masks."""
    boxes = [
        _intersect(np.array([p.box for p in side]).reshape(-1, 4), shared)
        for side in (ones, others)
    ]
    ious = _ious(*boxes)
    for i, j in zip(*np.nonzero(ious), strict=True):
        one, other = ones[i], others[j]
        if one.label != other.label:
            continue
        iou = ious[i, j]
        if one.crop and other.crop:
            window = Tile(*shared.astype(int).tolist())
            a, b = _paint([one.crop], window), _paint([other.crop], window)
            if covered := np.count_nonzero(a | b):
                iou = np.count_nonzero(a & b) / covered
        if iou > _SAME_OBJECT:
            yield iou * one.score * other.score, one, other


def _merge(group: list[_Piece], corners: np.ndarray, cores: np.ndarray) -> _Piece | None:
    """The best view of the whole object if a tile had one, or else the union of its pieces."""
    box = _around(np.array([piece.box for piece in group]))
    sees_all = np.asarray((_intersect(cores, box) == box).all(axis=1))
    if whole := [piece for piece in group if sees_all[piece.tile]]:
        return max(whole, key=lambda piece: piece.score)
    if sees_all.any():
        return None  # a scrap at an edge; the tile with the full view found something else there
    best = max(group, key=lambda piece: piece.score)
    crops = [piece.crop for piece in group if piece.crop]
    # A pasted mask reaches a little beyond its box, but never beyond its tile.
    reach = _around(corners[[piece.tile for piece in group]])
    window = Tile(*_intersect(box + np.array([-2, -2, 3, 3]), reach).astype(int).tolist())
    return best._replace(box=box, crop=partial(_union, crops, window) if crops else None)


def _suppress(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, iou: float) -> np.ndarray:
    """The indices that class-wise NMS keeps, best first."""
    from torchvision.ops import batched_nms

    # In float64, since it moves classes apart by adding multiples of the image's size.
    tensors = (
        torch.from_numpy(boxes).double(),
        torch.from_numpy(scores).double(),
        torch.from_numpy(labels),
    )
    return batched_nms(*tensors, iou).numpy()


def _intersect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    corners = (
        np.maximum(first[..., :2], second[..., :2]),
        np.minimum(first[..., 2:], second[..., 2:]),
    )
    return np.concatenate(corners, axis=-1)


def _around(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)


def _moved(crop: LazyCrop, x: int, y: int) -> MaskCrop:
    left, top, pixels = crop()
    return MaskCrop(left + x, top + y, pixels)


def _paint(crops: Sequence[LazyCrop], window: Tile) -> np.ndarray:
    """The union of masks inside a window."""
    canvas = np.zeros((window.bottom - window.top, window.right - window.left), dtype=bool)
    for crop in crops:
        left, top, pixels = crop()
        x, y = left - window.left, top - window.top
        target = canvas[
            max(y, 0) : max(y + pixels.shape[0], 0), max(x, 0) : max(x + pixels.shape[1], 0)
        ]
        target |= pixels[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
    return canvas


def _union(crops: Sequence[LazyCrop], window: Tile) -> MaskCrop:
    return MaskCrop(window.left, window.top, _paint(crops, window))
