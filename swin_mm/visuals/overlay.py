"""Draw instances or a label map over an image, legibly at any size."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from swin_mm.errors import UserError
from swin_mm.palette import Palette, class_colours

# A full-image boolean array, or a crop of one: (left, top, boolean array).
Mask = np.ndarray | tuple[int, int, np.ndarray]

# A picture has its image's size, unless the longer side is outside this range.
MIN_SIDE, MAX_SIDE = 480, 16384
_SHRUNK_AREA = 1 << 26  # pixels at most: drawing takes up to 11 bytes for each
OPACITY = 0.5
PARTS = "masks", "boxes", "names", "scores"
type Parts = str | Sequence[str] | None
_CROWD = 40  # objects, beyond which boxes and captions would hide the image
_MIN_FONT = 12
_STRIP_ROWS = 512


def parse_parts(parts: str | Sequence[str]) -> set[str]:
    names = {name.strip() for name in (parts.split(",") if isinstance(parts, str) else parts)}
    if not names or not names <= {*PARTS}:
        raise UserError(f"--draw takes some of {','.join(PARTS)}, not {parts!r}.")
    return names


def draw_instances(
    image: np.ndarray,
    boxes: np.ndarray | Sequence[Sequence[float]],
    labels: np.ndarray | Sequence[int],
    classes: Sequence[str],
    *,
    masks: Sequence[Mask | Callable[[], Mask] | None] | None = None,
    scores: np.ndarray | Sequence[float] | None = None,
    palette: Palette | None = None,
    parts: Parts = None,
) -> Image.Image:
    """Draw xyxy boxes, their masks and a caption each on a copy of an RGB image.

    `parts` chooses among those. By default a crowd gets only outlines, of masks if it has them.
    A mask may be given as a function that makes it, so that only one is in memory at a time.
    """
    canvas, zoom = _canvas(image)
    corners = np.asarray(boxes, dtype=np.float64).reshape(-1, 4) * zoom
    colours = [tuple(colour) for colour in class_colours(len(classes), palette).tolist()]
    extents = np.sqrt((corners[:, 2:] - corners[:, :2]).clip(0).prod(axis=1))
    # Marks grow with the picture, but small objects keep small ones, which are read by zooming in.
    font_sizes = (extents / 7).clip(_MIN_FONT, _font_size(canvas)).round().astype(int).tolist()
    order = np.argsort(-extents).tolist()  # small objects end up on top

    is_crowd = parts is None and len(order) > _CROWD
    shown = (
        {"boxes" if masks is None else "masks"}
        if is_crowd
        else parse_parts(PARTS if parts is None else parts)
    )

    for i in order:
        if masks is not None and "masks" in shown and (mask := masks[i]) is not None:
            mask = mask() if callable(mask) else mask
            _paint_mask(
                canvas, mask, zoom, colours[labels[i]], max(1, font_sizes[i] // 12), is_crowd
            )

    picture = Image.fromarray(canvas)
    pen = ImageDraw.Draw(picture)
    for i in order if "boxes" in shown else ():
        left, right = sorted(corners[i, 0::2])
        top, bottom = sorted(corners[i, 1::2])
        pen.rectangle(
            (left, top, right, bottom),
            outline=colours[labels[i]],
            width=font_sizes[i] // (12 if is_crowd else 6),
        )

    # Where captions would collide, the best instances get them.
    taken = np.empty((0, 4))
    for i in order if scores is None else np.argsort(scores)[::-1].tolist():
        has_score = scores is not None and "scores" in shown
        is_named = "names" in shown and (len(classes) > 1 or not (has_score and len(taken)))
        words = [classes[labels[i]]] * is_named + ([f"{scores[i]:.2f}"] if has_score else [])  # type: ignore[index]
        if not (text := " ".join(words)):
            continue
        font, margin = font_of(font_sizes[i]), font_sizes[i] / 4
        size = font.getlength(text) + 2 * margin, font_sizes[i] + margin
        place = _place_caption(corners[i], size, picture.size, taken)
        if place is None:
            continue
        taken = np.vstack([taken, place])
        colour = colours[labels[i]]
        ink = "black" if np.dot(colour, (0.299, 0.587, 0.114)) > 140 else "white"
        pen.rectangle(place.tolist(), fill=colour)
        pen.text((place[0] + margin, place[1] + size[1] / 2), text, ink, font, anchor="lm")
    return picture


def draw_label_map(
    image: np.ndarray,
    label_map: np.ndarray,
    classes: Sequence[str],
    *,
    palette: Palette | None = None,
    legend: bool = True,
) -> Image.Image:
    """Tint a copy of an RGB image by label, with a legend of the classes present below it.

    Pixels whose value is not a label (255 for "ignore", say) keep their colour.
    """
    canvas, _ = _canvas(image)
    height, width = canvas.shape[:2]
    colours = class_colours(len(classes), palette)
    rows, columns = (
        _nearest(*sides) for sides in zip(label_map.shape, (height, width), strict=True)
    )
    areas = np.zeros(len(classes), dtype=np.int64)
    for top in range(0, height, _STRIP_ROWS):
        strip = canvas[top : top + _STRIP_ROWS]
        labels = label_map[rows[top : top + _STRIP_ROWS]][:, columns]
        known = (labels >= 0) & (labels < len(classes))
        areas += np.bincount(labels[known], minlength=len(classes))
        tinted = cv2.addWeighted(
            strip, 1 - OPACITY, colours.take(labels, axis=0, mode="clip"), OPACITY, 0
        )
        np.copyto(strip, tinted, where=known[..., None])

    present = [label for label in np.argsort(-areas, kind="stable").tolist() if areas[label]]
    if not legend or not present:
        return Image.fromarray(canvas)
    entries = [
        (f"{classes[i]} {_percent(areas[i] / (height * width))}", tuple(colours[i].tolist()))
        for i in present
    ]
    key = _legend(entries, width, _font_size(canvas))
    picture = Image.new("RGB", (max(width, key.width), height + key.height), "white")
    picture.paste(Image.fromarray(canvas))
    picture.paste(key, (0, height))
    return picture


def _canvas(image: np.ndarray) -> tuple[np.ndarray, float]:
    """A copy of the image to draw on, and the factor by which it was enlarged."""
    height, width = image.shape[:2]
    side = max(height, width)
    if MIN_SIDE <= side <= MAX_SIDE:
        return image.copy(), 1
    shrunk = min(MAX_SIDE / side, math.sqrt(_SHRUNK_AREA / (height * width)))
    zoom = math.ceil(MIN_SIDE / side) if side < MIN_SIDE else shrunk
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    return cv2.resize(
        image, size, interpolation=cv2.INTER_LINEAR if zoom > 1 else cv2.INTER_AREA
    ), zoom


def _nearest(old: int, new: int) -> np.ndarray:
    """For each of `new` positions along an axis, the nearest of `old` ones."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _font_size(canvas: np.ndarray) -> int:
    return max(_MIN_FONT + 1, round(math.sqrt(canvas.shape[0] * canvas.shape[1]) / 50))


@lru_cache(maxsize=64)
def font_of(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has few letters beyond ASCII.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"


def _paint_mask(
    canvas: np.ndarray, mask: Mask, zoom: float, colour: tuple[int, ...], line: int, bare: bool
) -> None:
    """Tint a mask and outline it in white, which tells touching objects of one class apart.

    A `bare` one gets an outline in its colour alone.
    """
    x, y, pixels = (0, 0, mask) if isinstance(mask, np.ndarray) else mask
    left, top = round(x * zoom), round(y * zoom)
    region = canvas[
        top : round((y + pixels.shape[0]) * zoom), left : round((x + pixels.shape[1]) * zoom)
    ]
    if not region.size:
        return
    inside = cv2.resize(
        pixels.astype(np.uint8), region.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT
    )
    # One affine map of the channels: (1 - opacity) * pixel + opacity * colour.
    blend = np.column_stack([np.eye(3) * (1 - OPACITY), np.multiply(colour, OPACITY)])
    if not bare:
        cv2.copyTo(cv2.transform(region, blend), inside, region)
    outlines, _ = cv2.findContours(
        inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top)
    )
    cv2.drawContours(canvas, outlines, -1, colour if bare else (255, 255, 255), line)


def _place_caption(
    box: np.ndarray, size: tuple[float, float], bounds: tuple[int, int], taken: np.ndarray
) -> np.ndarray | None:
    """An xyxy place at a box's corner, inside the picture and clear of those `taken`, if any."""
    width, height = size
    starts = np.array([(x, y) for y in (box[1] - height, box[3]) for x in (box[0], box[2] - width)])
    starts = np.minimum(starts, np.subtract(bounds, size)).clip(0)
    places = np.hstack([starts, starts + size])
    shared = np.minimum(places[:, None, 2:], taken[:, 2:]) - np.maximum(
        places[:, None, :2], taken[:, :2]
    )
    return next(iter(places[~(shared > 0).all(axis=2).any(axis=1)]), None)


def _legend(
    entries: Sequence[tuple[str, tuple[int, ...]]], width: int, font_size: int
) -> Image.Image:
    """Swatches and names in as many columns as fit `width`; wider only if a single name is."""
    font, gap, row = font_of(font_size), font_size // 2, round(font_size * 1.5)
    column = math.ceil(max(font.getlength(text) for text, _ in entries)) + font_size + 3 * gap
    per_row = max(1, (width - gap) // column)
    size = max(width, column + gap), math.ceil(len(entries) / per_row) * row + 2 * gap
    key = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(key)
    for i, (text, colour) in enumerate(entries):
        x, y = gap + i % per_row * column, gap + (i // per_row + 0.5) * row
        pen.rectangle((x, y - gap, x + font_size, y + gap), fill=colour, outline="gray")
        pen.text((x + font_size + gap, y), text, "black", font, anchor="lm")
    return key
