"""The scale of each band of images that are not photos, from the whole training set."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from swin_mm.data import DatasetInfo
from swin_mm.data.bands import BINARY, Pixels, check_bands
from swin_mm.data.images import load_image, read_pixels
from swin_mm.log import log

_IMAGES, _PIXELS = 1000, 2_000_000  # looked at, evenly spread
_TAIL = 0.1  # percent at each end, so that hot pixels have no say


def fit_bands(data: DatasetInfo) -> dict[str, Any] | None:
    """The `bands` of `swin_mm.LoadImage`, or None for photos."""
    kinds = {sample.kind for sample in data.samples}
    if kinds <= {(1, "uint8"), (3, "uint8")}:
        return None
    paths = [sample.path for sample in data.splits["train"]]
    paths = paths[:: -(-len(paths) // _IMAGES)]

    def thinned(path: Any) -> Pixels:
        pixels = read_pixels(path).thinned(_PIXELS // len(paths))
        return pixels._replace(values=pixels.values.copy())

    with ThreadPoolExecutor(2) as pool:
        images = list(pool.map(thinned, paths))
    spare = [one for one in images if _may_be_alpha(one)]
    shares = [one.binary_share() if one.is_tiff else 1 for one in spare]
    has_alpha = bool(spare and np.mean(shares) >= BINARY)
    counts = {count - (has_alpha and count in (2, 4)) for count, _ in kinds}
    depths = {dtype == "uint8" for _, dtype in kinds}
    if counts <= {1, 3} and (True in depths or len(counts) > 1):
        if False in depths:
            log("The images differ in depth, so each is scaled to 8 bits by its own values")
        return None

    first = images[0].values
    count = first.shape[2] - (has_alpha and first.shape[2] in (2, 4))
    low, high = np.zeros(count), np.full(count, 255.0)
    bands = dict(low=low.tolist(), high=high.tolist(), dtype=first.dtype.name, alpha=has_alpha)
    keep_bands(data, bands)
    if first.dtype != np.uint8:
        values = np.concatenate([one.as_floats()[..., :count].reshape(-1, count) for one in images])
        values = np.where(np.isnan(values).all(axis=0), 0, values)
        low, high = np.nanpercentile(values, [_TAIL, 100 - _TAIL], axis=0)
        high = np.where(high > low, high, np.nanmax(values, axis=0))  # a band that is mostly empty
        high = np.where(high > low, high, low + np.maximum(abs(low), 1))
    ranges = ", ".join(f"{start:.4g} to {stop:.4g}" for start, stop in zip(low, high, strict=True))
    log(f"The model reads {count} band{'s' * (count > 1)} of {first.dtype}, scaled from {ranges}")
    return bands | dict(low=low.tolist(), high=high.tolist())


def keep_bands(data: DatasetInfo, bands: dict[str, Any] | None) -> dict[str, Any] | None:
    """`bands`, if every image has them."""
    for (count, dtype), sample in {sample.kind: sample for sample in data.samples}.items():
        if bands:
            check_bands(Pixels(np.empty((1, 1, count), dtype), data.name(sample.path)), bands)
        elif count not in (1, 3):
            load_image(sample.path)  # refuses what is no photo
    return bands


def _may_be_alpha(pixels: Pixels) -> bool:
    return pixels.values.shape[2] == 4 or (pixels.values.shape[2] == 2 and pixels.has_alpha)


def use_bands(model: Any, bands: dict[str, Any] | None) -> None:
    """Give the backbone as many inputs. One band or three pass for a photo's."""
    if bands and (count := len(bands["low"])) not in (1, 3):
        model.backbone.in_channels = count
        settings = model.data_preprocessor
        means = {key: [round(float(np.mean(settings[key])), 2)] for key in ("mean", "std")}
        settings.update(means, bgr_to_rgb=False)
