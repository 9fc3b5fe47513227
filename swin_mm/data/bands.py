"""From an image's stored values to what a model reads: 8-bit RGB, or bands on a fixed scale."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from swin_mm.errors import UserError

MAX_BANDS = 128  # the most that OpenCV resizes
BINARY = 0.95  # of a band lies at 0 or at full scale, if it is transparency
_STRIP_PIXELS = 1 << 22


class Pixels(NamedTuple):
    """An upright image as it is stored."""

    values: np.ndarray  # (H, W, bands)
    name: str
    nodata: float | None = None
    is_tiff: bool = False  # whose fourth band is often infrared, though it is tagged as alpha
    has_alpha: bool = True  # if it has a band to spare

    def part(self, where: Any) -> Pixels:
        return self._replace(values=self.values[where])

    def thinned(self, count: int) -> Pixels:
        """About `count` evenly spread pixels."""
        step = int(np.sqrt(self.values[..., 0].size / count)) | 1
        return self.part(np.s_[::step, ::step])

    def as_floats(self) -> np.ndarray:
        """A float32 copy, with NaN where there is no data."""
        with np.errstate(over="ignore"):
            values = self.values.astype(np.float32, order="C")
            if self.values.dtype.kind == "f" or self.nodata is not None:
                values[np.isinf(values) | (values == np.float32(self.nodata))] = np.nan
        return values

    def binary_share(self) -> float:
        """How much of the last band lies at 0 or at full scale."""
        band = self.thinned(1 << 16).values[..., -1]
        full = np.iinfo(band.dtype).max if band.dtype.kind in "ui" else 1
        return float(np.isin(band, (0, full)).mean())


def to_rgb(pixels: Pixels) -> np.ndarray:
    """(H, W, 3) uint8 from grey or RGB, with or without transparency."""
    values, (height, width, bands) = pixels.values, pixels.values.shape
    has_spare = bands == 4 or (bands == 2 and pixels.is_tiff and pixels.has_alpha)
    is_clear = has_spare and (not pixels.is_tiff or pixels.binary_share() >= BINARY)
    if bands - (is_clear or (has_spare and pixels.has_alpha)) not in (1, 3):
        raise UserError(
            f"{pixels.name} has {bands} bands (its shape is {values.shape}), where grey, RGB or "
            "RGBA is needed. Use a model that was trained on such images."
        )
    rgb = preview(pixels)
    if (
        is_clear
        and pixels.has_alpha
        and (alpha := _to_8_bits(pixels.part(np.s_[..., -1:]))).min() < 255
    ):
        # As a labelling tool shows it: a black drawing on a clear ground would otherwise vanish.
        page = Image.new("RGB", (width, height), "white")
        page.paste(Image.fromarray(rgb), mask=Image.fromarray(alpha[..., 0]))
        return np.array(page)
    return rgb


def preview(pixels: Pixels) -> np.ndarray:
    """(H, W, 3) uint8 of the first three bands, or of the first alone if there are fewer."""
    rgb = _to_8_bits(pixels.part(np.s_[..., : 3 if pixels.values.shape[2] >= 3 else 1]))
    return rgb.repeat(3, axis=2) if rgb.shape[2] == 1 else np.ascontiguousarray(rgb)


def for_model(pixels: Pixels, bands: Mapping[str, Any] | None) -> np.ndarray:
    """What `swin_mm.LoadImage` gives: BGR photos or, with `bands`, float32 on the same scale.

    Each band's `low` becomes 0 and its `high` 255. One band is repeated thrice, and three are
    reversed like a photo's.
    """
    if not bands:
        return cv2.cvtColor(to_rgb(pixels), cv2.COLOR_RGB2BGR)
    check_bands(pixels, bands)
    low, high = np.float32(bands["low"]), np.float32(bands["high"])
    values = pixels.part(np.s_[..., : low.size]).as_floats()
    with np.errstate(over="ignore"):
        values -= low
        values *= 255 / (high - low)
    values = np.nan_to_num(values.clip(-255, 510, out=values), copy=False)
    return (
        values.repeat(3, axis=2)
        if low.size == 1
        else np.ascontiguousarray(values[..., :: -1 if low.size == 3 else 1])
    )


def check_bands(pixels: Pixels, bands: Mapping[str, Any]) -> None:
    count, wanted, dtype = pixels.values.shape[2], len(bands["low"]), pixels.values.dtype
    has_spare = count == wanted + 1 and count in (2, 4) and bands["alpha"]
    if (count != wanted and not has_spare) or (dtype == np.uint8) != (bands["dtype"] == "uint8"):
        raise UserError(
            f"{pixels.name} has {count} band{'s' * (count > 1)} of {dtype}, and the model takes "
            f"{wanted} of {bands['dtype']}. Give it images like those that it was trained on."
        )


def _strips(pixels: Pixels) -> Iterator[tuple[slice, np.ndarray]]:
    rows = _STRIP_PIXELS // pixels.values.shape[1] + 1
    for top in range(0, len(pixels.values), rows):
        yield slice(top, top + rows), pixels.part(slice(top, top + rows)).as_floats()


def _extremes(pixels: Pixels) -> tuple[float, float]:
    """The least and the greatest value, but for lone pixels far beyond the rest."""

    def search(arrays: Iterator[np.ndarray]) -> tuple[float, float]:
        ends = [(np.fmin.reduce(x, None), np.fmax.reduce(x, None)) for x in arrays]
        return float(np.fmin.reduce(ends, None)), float(np.fmax.reduce(ends, None))

    def smoothed(values: np.ndarray) -> np.ndarray:
        filler = np.fmin.reduce(values, None)
        return cv2.medianBlur(np.nan_to_num(values, copy=False, nan=filler), 3)

    low, high = search(smoothed(values) for _, values in _strips(pixels))
    margin = high - low if high > low and min(pixels.values.shape[:2]) >= 8 else np.inf
    strips = (values for _, values in _strips(pixels))
    return search(np.where((x < low - margin) | (x > high + margin), np.nan, x) for x in strips)


def _to_8_bits(pixels: Pixels) -> np.ndarray:
    """Scale by the bit depth that the values fill, or stretch them if they lie in a narrow band."""
    if pixels.values.dtype == np.uint8:
        return pixels.values
    (low, high), out = _extremes(pixels), np.zeros(pixels.values.shape, np.uint8)
    if np.isnan(low):
        return out
    is_unit = pixels.values.dtype.kind in "bf" and high <= 1
    top = 1 if is_unit else 2 ** max(int(high).bit_length(), 8) - 1
    is_narrow = top > 255 and high - low < top / 8
    bottom, span = (low, high - low) if high > low and (low < 0 or is_narrow) else (0, top)
    for rows, values in _strips(pixels):
        with np.errstate(over="ignore"):
            out[rows] = np.nan_to_num(((values - bottom) * (255 / span)).round().clip(0, 255))
    return out
