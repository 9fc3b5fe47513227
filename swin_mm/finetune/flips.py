"""Whether a horizontal flip would turn one class into another."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations

import cv2
import numpy as np

from swin_mm.data import DatasetInfo, Sample, geometry
from swin_mm.errors import UserError
from swin_mm.log import log
from swin_mm.ops.rle import crop_of

FLIPS = {
    "none": [],
    "horizontal": [dict(type="RandomFlip", prob=0.5)],
    "all": [dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"])],
}
_NO_SIDE = re.compile(r"cleft|leftover|(copy|up|out|down|al|[bfw]|sp)right")
_SIDE = 16  # of a mean mask
_IMAGES, _OBJECTS, _FEWEST = 200, 200, 6  # looked at, in all and of a class; and needed of one


def flip_steps(data: DatasetInfo, flip: str | None) -> list[dict]:
    """The training pipeline's steps for `--flip`, or for what the classes allow."""
    if flip is None:
        reason = _sided_name(data.classes) or _mirrored_pair(data)
        flip = "none" if reason else "horizontal"
        said = (
            f"are not flipped, since {reason}" if reason else "are flipped horizontally at random"
        )
        log(f"Training images {said}; see --flip")
    if flip not in FLIPS:
        raise UserError(f"--flip takes {', '.join(FLIPS)}, not {flip!r}")
    return [dict(step) for step in FLIPS[flip]]


def _sided_name(classes: list[str]) -> str | None:
    for name in classes:
        if re.search("left|right", _NO_SIDE.sub("", name.lower())):
            return f"the class {name!r} names a side"
    return None


def _mirrored_pair(data: DatasetInfo) -> str | None:
    """Two classes whose mean masks, in their boxes or in the image, are each other's mirror."""
    samples, maps = data.splits["train"], defaultdict[tuple[int, str], list](list)
    for sample in samples[:: -(-len(samples) // _IMAGES)]:
        for label, frame, pixels in _masks(data, sample):
            if len(maps[label, frame]) < _OBJECTS and pixels.size:
                size = _SIDE, _SIDE if frame == "box" else 1  # in the image, only the side matters
                maps[label, frame].append(
                    cv2.resize(pixels * 255.0, size, interpolation=cv2.INTER_AREA)
                )
    lopsided = {key: found for key, own in maps.items() if (found := _asymmetry(np.array(own)))}
    for (ours, (mean, to_itself)), (theirs, (other, _)) in permutations(lopsided.items(), 2):
        if ours[1] == theirs[1] and np.square(mean[:, ::-1] - other).sum() < to_itself / 2:
            first, second = data.classes[ours[0]], data.classes[theirs[0]]
            return f"{first!r} looks like {second!r} in a mirror"
    return None


def _asymmetry(masks: np.ndarray) -> tuple[np.ndarray, float] | None:
    """The mean at length 1 and its squared distance from its mirror, if that is beyond chance."""
    if len(masks) < _FEWEST or not masks.any():
        return None
    masks = masks / np.linalg.norm(masks.mean(axis=0))
    changes = masks - masks[..., ::-1]
    distance, by_chance = np.square(changes.mean(axis=0)).sum(), changes.var(axis=0, ddof=1).sum()
    return (
        (masks.mean(axis=0), distance) if distance > max(0.05, 8 * by_chance / len(masks)) else None
    )


def _masks(data: DatasetInfo, sample: Sample) -> Iterator[tuple[int, str, np.ndarray]]:
    """Each object's label and mask, in the "image" and in its "box"."""
    if sample.mask_path:
        zoom = min(1, 256 / max(sample.height, sample.width))
        size = max(1, round(sample.height * zoom)), max(1, round(sample.width * zoom))
        labels = geometry.resize(data.label_map(sample), size)
        for label in sample.labels:
            yield label, "image", (mask := (labels == label).astype(np.uint8))
            _, parts, boxes, _ = cv2.connectedComponentsWithStats(mask)
            for part, (x, y, width, height, area) in enumerate(boxes[1:_OBJECTS].tolist(), 1):
                if area >= _SIDE:
                    yield label, "box", parts[y : y + height, x : x + width] == part
        return
    for instance in sample.objects[:_OBJECTS]:
        own = geometry.crop(instance.region, sample.size)
        columns = np.zeros((1, sample.width))
        own._replace(top=0).region(columns)[:] = own.pixels.sum(axis=0)
        yield instance.label, "image", columns / sample.height
        yield instance.label, "box", crop_of(own.pixels).pixels
