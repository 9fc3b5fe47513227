"""TIFF files of any depth and number of bands, stored as samples or as pages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import IO, Any

import numpy as np

from swin_mm.data.bands import MAX_BANDS, Pixels
from swin_mm.errors import UserError

_MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_ORIENTATION, _GDAL_NODATA = 274, 42113
_GREY, _RGB, _YCBCR, _JPEG = 1, 2, 6, 7
_MAX_VALUES = 2_000_000_000
_STACKS = {"Z": "Z slices", "T": "time points"}

# tifffile complains of GDAL's usual value for float32. We read that tag ourselves.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


class Tiff:
    """A file's first image, which has been checked but not decoded."""

    def __init__(self, file: Any, name: str) -> None:
        self.series, self.name = file.series[0], name
        page, axes, shape = self.series.keyframe, self.series.axes, self.series.shape
        if axes == "QYX" and shape[2] <= 16 < shape[0]:  # an (H, W, C) array, saved as it was
            axes = "YXS"
        others = {axis: n for axis, n in zip(axes, shape, strict=True) if axis not in "YX"}
        twins = sum(other.shape == shape for other in file.series)
        stacks = [f"{n} {_STACKS.get(a, 'pages')}" for a, n in others.items() if a not in "CS"]
        if stacks := stacks or [f"{twins} images"] * (twins > 1):
            raise UserError(
                f"{name} is a stack of {' and '.join(stacks)}. Save each as an image or, if they "
                "are bands, as the channels of an ImageJ or OME file."
            )
        self._order = [axes.index(axis) for axis in ("Y", "X", *others)]
        self.size = shape[self._order[0]], shape[self._order[1]]
        self.kind = (bands := prod(others.values())), self.series.dtype.name
        if bands > MAX_BANDS or prod(shape) > _MAX_VALUES or self.series.dtype.kind not in "uif":
            raise UserError(
                f"{name} has {bands} bands of {self.kind[1]}. At most {MAX_BANDS} bands of real "
                f"numbers are read, with {_MAX_VALUES:,} values in all."
            )
        self.has_alpha = bands in (2, 4) and any(page.extrasamples[-1:])
        orientation = page.tags.valueof(_ORIENTATION, 1)
        self.orientation = int(orientation) if orientation in range(1, 9) else 1
        nodata = page.tags.valueof(_GDAL_NODATA)
        self.nodata = None if nodata is None else float(nodata)
        for one in self.series.pages:
            ends = np.add(one.dataoffsets, one.databytecounts) if one is not None else [np.inf]
            if max(ends) > file.filehandle.size:
                raise ValueError("it is cut short")

    def read(self) -> Pixels:
        try:
            values = self.series.asarray().transpose(self._order).reshape(*self.size, -1)
        except (RuntimeError, IndexError) as error:  # each codec has its own
            raise ValueError(error) from error
        return Pixels(values, self.name, self.nodata, is_tiff=True, has_alpha=self.has_alpha)


@contextmanager
def open_tiff(file: IO[bytes], name: str) -> Iterator[Tiff | None]:
    """None for other formats, and for the colour models that Pillow converts, such as CMYK."""
    is_tiff = file.read(4) in _MAGIC
    file.seek(0)
    if not is_tiff:
        yield None
        return
    import tifffile

    with tifffile.TiffFile(file) as opened:
        try:
            page = opened.pages.first
            colours = page.photometric
            is_plain = colours in (_GREY, _RGB) or (colours, page.compression) == (_YCBCR, _JPEG)
            found = Tiff(opened, name) if is_plain and page.bitspersample >= 8 else None
        except (IndexError, RuntimeError, AttributeError, ArithmeticError) as error:
            raise ValueError("its tags are damaged") from error
        yield found
