"""Near-copies: one picture flipped, turned, resized, re-encoded or brightened, or a video's next.

Images are compared by the fine detail of their thumbnails, which similar scenes do not share.
Each is compared with a few candidates alone, so the time is about linear in their number.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, product
from pathlib import Path

import cv2
import numpy as np
from scipy.fft import dctn
from scipy.spatial import KDTree

from swin_mm.data.images import load_grey
from swin_mm.errors import UserError

# Unrelated photos have a likeness of about 0.1, and seldom 0.4.
SAME_PICTURE, SAME_SHOT, NEXT_FRAME = 0.8, 0.5, 0.35
_SIDE, _SHIFT = 32, 2  # of a thumbnail, and how far it may have moved, in its cells
_ALIKE, _NEXT = 8, 2  # candidates: by their coarse look, and by their place among the names


def natural_order(path: Path) -> list:
    """A key under which `frame2` comes before `frame10`."""
    parts = re.split(r"([0-9]{1,100})", path.as_posix().casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def compare_candidates(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """(pairs, 2) places in `paths`, which are in their names' order, and each pair's likeness."""
    with ThreadPoolExecutor(min(8, os.process_cpu_count() or 1)) as pool:
        looks, details = map(np.stack, zip(*pool.map(_describe, paths), strict=True))
    places = np.arange(len(paths))[:, None]
    _, alike = KDTree(looks).query(looks, _ALIKE + 1, eps=1)
    others = np.hstack([alike, places + 1 + np.arange(_NEXT)])
    pairs = np.stack([np.minimum(places, others), np.maximum(places, others)], axis=2)
    pairs = np.unique(pairs[(others != places) & (others < len(paths))], axis=0)
    parts = (np.array(part).T for part in batched(pairs, 128, strict=False))
    return pairs, np.concatenate([[], *(_likeness(*details[part]) for part in parts)])


def _describe(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A few numbers that no flip or turn changes, and the detail, of length 1 or all zero."""
    try:
        grey = _without_border(load_grey(path, 2 * _SIDE))
    except UserError:  # training names the file when it gets there
        grey = np.zeros((_SIDE, _SIDE), np.float32)
    grey = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    grey = (grey - np.median(grey)) / max(np.ptp(grey), 1e-30)
    detail = grey - cv2.GaussianBlur(grey, (0, 0), 1.5)
    # Each region gets the same say, so that a caption or a logo does not decide.
    contrast = cv2.GaussianBlur(np.abs(detail), (0, 0), 2)
    detail /= contrast + 0.2 * contrast.mean() + 1e-3
    ranks = np.searchsorted(np.sort(grey, axis=None), grey)  # which brightening keeps
    waves = np.abs(dctn(ranks)[:5, :5])
    look = (waves + waves.T)[np.triu_indices(5)][1:]
    return _unit(look), _unit(detail).astype(np.float16)


def _without_border(grey: np.ndarray) -> np.ndarray:
    """Cut off plain bands of equal width on opposite sides, whose edges many images would share."""
    for _ in range(2):
        varied = np.ptp(grey, axis=1) > 0.03 * np.ptp(grey)
        if (band := min(varied.argmax(), varied[::-1].argmax())) and len(grey) > 2 * band + 2:
            grey = grey[band + 1 : -band - 1]
        grey = grey.T
    return grey


def _unit(values: np.ndarray) -> np.ndarray:
    return values / max(np.linalg.norm(values), 1e-6)


def _likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The best correlation of (N, side, side) details, over flips, turns and small moves."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    views = [
        view[:, ::down, ::across]
        for view, down, across in product((second, second.mT), (1, -1), (1, -1))
    ]
    padded = np.pad(second, [(0, 0), *[(_SHIFT, _SHIFT)] * 2])
    moves = product(range(2 * _SHIFT + 1), repeat=2)
    views += [padded[:, y : y + _SIDE, x : x + _SIDE] for y, x in moves]
    return np.max([np.einsum("nij,nij->n", first, view) for view in views], axis=0)
