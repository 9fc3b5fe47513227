"""Detection in tiles: an object that several tiles see becomes one instance."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from swin_mm.inference.tiling.grid import Tile, overlap_of, tiles_of
from swin_mm.models.detector import Detections, LazyCrop
from swin_mm.ops.rle import MaskCrop

CONFIDENT = 0.3
_SAME_OBJECT = 0.5  # IoU, within the area that both tiles see
_EDGE = 1 / 16  # of the overlap: a box this close to a tile's edge may go on beyond it
_PART = 0.8  # of a piece lies in the object that it is a part of

type Detect = Callable[[Tile], Detections]


class _Piece(NamedTuple):
    """One tile's detection, in the whole image's coordinates."""

    tile: int
    box: np.ndarray
    score: float
    label: int
    crop: LazyCrop | None


class _Grid:
    def __init__(self, tiles: list[Tile], size: tuple[int, int], side: int) -> None:
        self.corners, self.side = np.array(tiles, np.float64), side
        self.image = np.array([0, 0, *size[::-1]])
        self.cores = self.core(self.corners)
        self._spans = [np.unique(self.cores[:, axis::2], axis=0) for axis in (0, 1)]

    def core(self, windows: np.ndarray, zoom: float = 1) -> np.ndarray:
        """The part of a window in which a box is surely whole. The image's edges cut nothing."""
        margin = overlap_of(self.side) * _EDGE / zoom
        return windows + np.where(windows != self.image, margin, -np.inf) * (1, 1, -1, -1)

    def sees_whole(self, box: np.ndarray) -> bool:
        """Whether any tile does."""
        return all(
            spans[spans[:, 0].searchsorted(box[axis], "right") - 1, 1] >= box[axis + 2]
            for axis, spans in enumerate(self._spans)
        )


def detect_in_tiles(
    detect: Detect, size: tuple[int, int], side: int, nms_iou: float, survey: Detect | None = None
) -> Detections:
    """Run `detect` on each tile, and merge what the tiles' edges cut or their overlaps repeat.

    `survey`, or else `detect`, gets windows wider than `side` around large objects, to shrink.
    """
    tiles, pieces = list[Tile](), list[_Piece]()
    for tile in tiles_of(size, side):
        found = detect(tile)
        if max(size) <= side:
            return found
        pieces += _pieces(found, tile, len(tiles))
        tiles.append(tile)

    grid, whole, joined = _Grid(tiles, size, side), [], []
    for group in _groups(pieces, grid):
        box = _around(_boxes(group))
        if views := [piece for piece in group if _holds(grid.cores[piece.tile], box)]:
            whole.append(max(views, key=lambda piece: piece.score))
        elif not grid.sees_whole(box):  # or else it is a scrap that a fuller view did not confirm
            joined.append(_join(group, box, grid))
    kept = _nms(whole + _look_again(survey or detect, joined, grid), nms_iou)
    return Detections(
        _boxes(kept).astype(np.float32),
        np.array([piece.score for piece in kept], np.float32),
        np.array([piece.label for piece in kept], np.int64),
        None if found.crops is None else [piece.crop for piece in kept if piece.crop],
    )


def _pieces(found: Detections, tile: Tile, index: int) -> Iterator[_Piece]:
    for i, box in enumerate(found.boxes + np.array(tile[:2] * 2)):
        crop = None if found.crops is None else partial(_moved, found.crops[i], tile.left, tile.top)
        yield _Piece(index, box, float(found.scores[i]), int(found.labels[i]), crop)


def _groups(pieces: list[_Piece], grid: _Grid) -> list[list[_Piece]]:
    """Link pieces that agree where their tiles overlap, best match first.

    A tile that saw two objects keeps them apart.
    """
    boxes, tiles = _boxes(pieces), np.array([piece.tile for piece in pieces], int)
    first, second = _index(pieces)(pieces)
    first, second = (part[tiles[first] < tiles[second]] for part in (first, second))
    shared = _intersect(grid.corners[tiles[first]], grid.corners[tiles[second]])
    ious = _iou(_intersect(boxes[first], shared), _intersect(boxes[second], shared))
    links = []
    for i, j, window, iou in zip(first, second, shared, ious, strict=True):
        one, other = pieces[i], pieces[j]
        if iou > 0.1 and one.crop and other.crop:
            window = _intersect(window, _around(boxes[[i, j]]) + np.array([-2, -2, 3, 3]))
            a, b = _paint([one.crop], window), _paint([other.crop], window)
            if covered := np.count_nonzero(a | b):
                iou = np.count_nonzero(a & b) / covered
        if iou > _SAME_OBJECT:
            links.append((iou * one.score * other.score, i, j))
    group_of = [[i] for i in range(len(pieces))]
    for _, i, j in sorted(links, reverse=True):
        group, joining = group_of[i], group_of[j]
        if set(tiles[group].tolist()).isdisjoint(tiles[joining].tolist()):
            group += joining
            for member in joining:
                group_of[member] = group
    return [[pieces[i] for i in group] for group in {id(own): own for own in group_of}.values()]


def _join(group: list[_Piece], box: np.ndarray, grid: _Grid) -> _Piece:
    best, crops = max(group, key=lambda piece: piece.score), [p.crop for p in group if p.crop]
    # A pasted mask reaches a little beyond its box, but never beyond its tile.
    reach = _around(grid.corners[[piece.tile for piece in group]])
    window = _intersect(box + np.array([-2, -2, 3, 3]), reach)
    return best._replace(box=box, crop=partial(_union, crops, window) if crops else None)


def _look_again(detect: Detect, joined: list[_Piece], grid: _Grid) -> list[_Piece]:
    """Put a view of each large object as a whole in place of its pieces, unless they agree.

    A tile inside an object may see nothing, and boxes cannot tell which pieces belong together.
    """
    joined.sort(key=lambda piece: -_area(piece.box))
    search, settled, replaced, accepted = _index(joined), set[int](), set[int](), list[_Piece]()
    has_seen_all = False
    for number, piece in enumerate(joined):
        sides, centre = piece.box[2:] - piece.box[:2], (piece.box[2:] + piece.box[:2]) / 2
        if number in settled or piece.score < CONFIDENT or max(sides) < overlap_of(grid.side):
            continue
        side, is_cut = max(1.5 * max(sides), grid.side), True
        while is_cut and number not in settled:
            if 1.6 * side >= max(grid.image):  # one view of the image serves all such objects
                if has_seen_all:
                    break
                side, has_seen_all = max(grid.image), True
            start = (centre - side / 2).clip(0, (grid.image[2:] - side).clip(0))
            window = _intersect(np.hstack([start, start + side]), grid.image).astype(int)
            core, tile = grid.core(window, grid.side / side), Tile(*window.tolist())
            side, is_cut = 2 * side, False
            for view in _pieces(detect(tile), tile, -1):
                if view.score < CONFIDENT or grid.sees_whole(view.box):
                    continue
                parts = [i for i in search([view])[1].tolist() if _share(joined[i], view) >= _PART]
                if not _holds(core, view.box):
                    touches = bool(_area(_intersect(view.box, piece.box)))
                    is_cut |= touches and view.label == piece.label
                elif parts and not any(_is_same(view, other) for other in accepted):
                    settled.update(parts)
                    if same := [i for i in parts if _is_same(view, joined[i], 0.9)]:
                        view = joined[same[0]]  # it has the finer mask
                    replaced.update(parts)
                    accepted.append(view._replace(score=max(joined[i].score for i in parts)))
    return accepted + [piece for i, piece in enumerate(joined) if i not in replaced]


def _share(part: _Piece, whole: _Piece) -> float:
    """How much of `part` lies in `whole`."""
    if not (part.crop and whole.crop):
        return _area(_intersect(part.box, whole.box)) / max(_area(part.box), 1e-9)
    ours, theirs = _paint([part.crop], part.box), _paint([whole.crop], part.box)
    return float((ours & theirs).sum() / max(ours.sum(), 1))


def _is_same(one: _Piece, other: _Piece, least: float = 0.7) -> bool:
    is_near = one.label == other.label and float(_iou(one.box, other.box)) > least
    return is_near and _share(one, other) > least


def _nms(pieces: list[_Piece], iou: float) -> list[_Piece]:
    """Class-wise, best first, in time that follows the number of neighbours."""
    pieces = sorted(pieces, key=lambda piece: -piece.score)
    boxes, (first, second) = _boxes(pieces), _index(pieces)(pieces)
    rivals = (first < second) & (_iou(boxes[first], boxes[second]) > iou)
    beaten: set[int] = set()
    for better, worse in sorted(zip(first[rivals].tolist(), second[rivals].tolist(), strict=True)):
        if better not in beaten:
            beaten.add(worse)
    return [piece for i, piece in enumerate(pieces) if i not in beaten]


def _index(pieces: list[_Piece]) -> Callable[[list[_Piece]], np.ndarray]:
    """A search for the pairs (its piece, one of `pieces`) of one class whose boxes touch."""
    import shapely

    tree, labels = shapely.STRtree(shapely.box(*_boxes(pieces).T)), _labels(pieces)

    def search(others: list[_Piece]) -> np.ndarray:
        pairs = tree.query(shapely.box(*_boxes(others).T))
        return pairs[:, _labels(others)[pairs[0]] == labels[pairs[1]]]

    return search


def _boxes(pieces: list[_Piece]) -> np.ndarray:
    return np.reshape([piece.box for piece in pieces], (-1, 4))


def _labels(pieces: list[_Piece]) -> np.ndarray:
    return np.array([piece.label for piece in pieces], int)


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = _area(_intersect(first, second))
    return shared / np.maximum(_area(first) + _area(second) - shared, 1e-9)


def _holds(window: np.ndarray, box: np.ndarray) -> bool:
    return bool((window[:2] <= box[:2]).all() and (box[2:] <= window[2:]).all())


def _intersect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    near, far = np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:]
    return np.concatenate([near, far], axis=-1)


def _around(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)


def _moved(crop: LazyCrop, x: int, y: int) -> MaskCrop:
    left, top, pixels = crop()
    return MaskCrop(left + x, top + y, pixels)


def _paint(crops: Sequence[LazyCrop], box: np.ndarray) -> np.ndarray:
    """The union of masks inside a box."""
    window = Tile(*box.astype(int).tolist())
    canvas = np.zeros(np.maximum(window.size, 0), bool)
    for crop in crops:
        part = crop().within(window)
        part.region(canvas)[part.pixels] = True
    return canvas


def _union(crops: Sequence[LazyCrop], box: np.ndarray) -> MaskCrop:
    return MaskCrop(int(box[0]), int(box[1]), _paint(crops, box))
