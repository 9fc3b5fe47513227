"""Mask files as codes: a grey value, a palette index, or a colour packed into one number."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from swin_mm.data.geometry import Size, resize
from swin_mm.data.images import exif_transpose, is_deep_colour, open_image, pending_orientation
from swin_mm.errors import UserError

COLOUR = 1 << 24  # set in the code of a colour that is not a grey


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def code_colour(code: int) -> tuple[int, int, int]:
    return (code >> 16 & 255, code >> 8 & 255, code & 255) if code >= COLOUR else (code, code, code)


def code_text(code: int) -> str:
    return f"colour {code_colour(code)}" if code >= COLOUR else f"value {code}"


class MaskScan(NamedTuple):
    """What one mask file holds."""

    size: Size  # upright
    counts: dict[int, int]  # pixels by code
    colours: dict[int, int]  # of a palette file: the colour code of each index in use
    is_lossy: bool
    is_blended: bool


@dataclass(frozen=True)
class MaskCoding:
    labels: dict[int, int]  # by code
    by_colour: bool  # whether palette files are read by colour, not by index

    def load(self, path: Path, orientation: int, size: Size) -> np.ndarray:
        with open_image(path) as image:
            codes, palette = _read(image, path)
        starts, lengths = _runs(codes)
        found, which = np.unique(starts, return_inverse=True)
        found = palette[found] if self.by_colour and palette is not None else found
        if not self.labels.keys() >= set(found.tolist()):
            raise UserError(f"{path} has changed since the dataset was read. Start again.")
        labels = np.array([self.labels[code] for code in found.tolist()], np.uint8)
        return resize(
            exif_transpose(labels[which].repeat(lengths).reshape(codes.shape), orientation), size
        )


def read_codes(path: Path) -> np.ndarray:
    with open_image(path) as image:
        return _read(image, path)[0]


def scan_mask(path: Path) -> MaskScan:
    with open_image(path) as image:
        is_lossy = image.format in ("JPEG", "MPO")
        codes, palette = _read(image, path)
    starts, lengths = _runs(codes)
    found, which, runs = np.unique(starts, return_inverse=True, return_counts=True)
    pixels = np.bincount(which, lengths).astype(np.int64)
    # Smoothing and compression leave many values that occur only as specks along the edges.
    specks = pixels < 1.5 * runs
    is_blended = bool(specks.sum() >= 8 and pixels[specks].sum() < codes.size / 3)
    colours = {} if palette is None else {i: int(palette[i]) for i in found.tolist()}
    counts = dict(zip(found.tolist(), pixels.tolist(), strict=True))
    return MaskScan((codes.shape[0], codes.shape[1]), counts, colours, is_lossy, is_blended)


def _runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and length of each run. A mask has far fewer runs than pixels."""
    flat = codes.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return flat[starts], np.diff(starts, append=flat.size)


def _read(image: Image.Image, path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Upright (H, W) codes, and for a palette file the colour code of each index."""
    orientation, palette = pending_orientation(image), None
    if is_deep_colour(image):
        raise UserError(f"{path} has 16-bit colour. Save masks as grey or 8-bit colour PNG.")
    if image.mode == "P":
        codes = np.asarray(image)
        entries = np.reshape([*(image.getpalette() or ()), *[0] * 768][:768], (256, 3))
        palette = colour_codes(entries)
        if image.format == "GIF" and palette.max() < COLOUR:  # a grey GIF lists just its own greys
            codes, palette = palette[codes], None
    elif image.mode in ("1", "L"):
        codes = np.asarray(image.convert("L"))
    elif image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if not ((values >= -1) & (values < COLOUR) & (values == values.round())).all():
            raise UserError(f"{path} has fractions or values out of range. Save whole labels.")
        codes = values.astype(np.int32)
        codes[codes == -1] = 255  # the other common mark of an unlabelled pixel
    else:
        pixels = np.asarray(image.convert("RGBA"))
        codes, alpha = colour_codes(pixels), pixels[..., 3]
        if alpha.min() < 255:  # painted on a clear layer, perhaps in black
            codes = np.where(alpha > 0, codes, 0) if codes.any() else alpha
    return exif_transpose(codes, orientation), palette
