"""The one image loader of training and prediction."""

import base64
import io
import json
import os
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from swin_mm.errors import UserError
from swin_mm.files import atomic_write

_SUFFIXES = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp .dib",
    "AVIF": ".avif",
    "GIF": ".gif",
    "JPEG2000": ".jp2 .j2k",
    "PPM": ".ppm .pgm .pbm .pnm",
}
IMAGE_SUFFIXES = frozenset(" ".join(_SUFFIXES.values()).split())
# Pictures that are not read, but must not pass unnoticed.
_UNREAD = (
    ".heic .heif .hif .jxl .jxr .qoi .tga .pcx .psd .xcf .svg .eps .exr .hdr .pfm .fits .dng .raw "
    ".cr2 .cr3 .crw .nef .arw .raf .orf .rw2 .pef .srw .dcm .dicom .nii .nii.gz .nrrd .mha .czi "
    ".nd2 .lif .lsm .oib .vsi .svs .ndpi .mrxs .ecw .sid"
)
PICTURE_SUFFIXES = (*IMAGE_SUFFIXES, *_UNREAD.split())
MAX_PIXELS = 500_000_000
SIGNATURE = "Predicted by swin_mm"  # the comment in every image file that we write

_BANDS = "only grey, RGB, RGBA and CMYK are read. Export the bands you need as an RGB image"
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, KeyError, TypeError, struct.error)

# Pillow's own guard would refuse aerial images that tiling handles; `open_image` enforces ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class ImageInfo(NamedTuple):
    """What is known of an image without its pixels."""

    width: int  # upright
    height: int
    orientation: int  # EXIF, 1 to 8
    fingerprint: int  # equal for equal files


def load_image(source: str | os.PathLike[str] | Image.Image | np.ndarray) -> np.ndarray:
    """Return a path, a PIL image or an RGB array as upright (H, W, 3) uint8 RGB."""
    if isinstance(source, np.ndarray):
        return _to_rgb(source, "the array")
    if isinstance(source, Image.Image):
        name = str(getattr(source, "filename", "") or "the PIL image")
        with _named_errors(name):
            _vet(source, name)
            return _to_rgb(_pixels(source), name)
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"An image is a path, a PIL image or an array, not a {type(source).__name__}."
        )
    with open_image(Path(source)) as image:
        return _to_rgb(_pixels(image), str(source))


def probe_image(path: Path) -> ImageInfo:
    """Check that a file is whole, decoding it only where its format has no cheaper proof."""
    with open_image(path) as image:
        orientation = _orientation(image)
        width, height = image.size
        if pending_orientation(image) > 4:
            width, height = height, width
        file = image.fp  # type: ignore[attr-defined]
        assert file is not None
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1024, 0))
        tail = file.read()
        if image.format == "PNG":
            image.verify()
        elif not (image.format in ("JPEG", "MPO") and tail.endswith(b"\xff\xd9")):
            image.load()
    return ImageInfo(width, height, orientation, size << 32 | zlib.crc32(tail))


def load_grey(path: Path, side: int) -> np.ndarray:
    """An image's upright float32 grey values, perhaps shrunk, but not below `side` pixels."""
    with open_image(path) as image:
        image.draft("L", (side, side))  # a JPEG is then decoded only in part
        pixels = np.atleast_3d(_pixels(image))[..., :3]
    step = max(1, min(pixels.shape[:2]) // (4 * side))
    values = np.nan_to_num(pixels[::step, ::step].astype(np.float32)).clip(-1e30, 1e30)
    return values @ np.ones(pixels.shape[2], np.float32)


def save_signed(image: Image.Image, path: Path) -> None:
    """Write an image file, whole or not at all, that `is_signed` tells from a user's own."""
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", SIGNATURE)
    try:
        if not (kind := Image.registered_extensions().get(path.suffix.lower())):
            raise ValueError("unknown file extension")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            image.save(file, kind, quality=90, comment=SIGNATURE, pnginfo=text, compress_level=3)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot write {path} ({error}). Choose another name or folder.") from error


def is_signed(path: Path) -> bool:
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            return image.info.get("comment") in (SIGNATURE, SIGNATURE.encode())
    except (*_DECODER_ERRORS, Image.DecompressionBombError):
        return False


def refuse_unsigned(path: Path, flag: str) -> None:
    """Our own images may be replaced. Others, such as a dataset's true masks, may not."""
    if path.exists() and not is_signed(path):
        raise UserError(
            f"{path} would be overwritten, and it is not an earlier prediction or sheet of ours. "
            f"Choose another {flag}."
        )


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image file, or the image inside a LabelMe file. Any failure names the file."""
    with _named_errors(str(path)), path.open("rb") as stored:
        file: IO[bytes] = stored
        if path.suffix.lower() == ".json":
            file = io.BytesIO(base64.b64decode(json.load(stored)["imageData"]))
        if path.suffix.lower() in _UNREAD.split():  # raw files hold a TIFF of their preview
            raise UnidentifiedImageError
        _vet_tiff_bands(file, str(path))
        with Image.open(file, formats=[*_SUFFIXES]) as image:
            _vet(image, str(path))
            # The other frames of a camera's MPO or of a TIFF are previews.
            if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
                raise UserError(f"{path} is an animation. Save each frame as an image.")
            yield image


def exif_transpose(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored (H, W, ...) pixels upright, given their EXIF orientation."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


def pending_orientation(image: Image.Image) -> int:
    """The orientation still to be applied to the decoded pixels: TIFF decoders apply their own."""
    return 1 if image.format == "TIFF" else _orientation(image)


def is_deep_colour(image: Image.Image) -> bool:
    """Whether an undecoded file has 16-bit colour, of which Pillow keeps the high byte alone."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and image.mode in ("RGB", "RGBA") and any(
        depth in str(tiles[0].args) for depth in (";16B", ";16L", ";16N")
    ))  # fmt: skip


def _orientation(image: Image.Image) -> int:
    # The base method reads the header alone; PNG's override decodes the whole image.
    value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


@contextmanager
def _named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{name} does not exist. Check the path.") from None
    except UnidentifiedImageError:
        raise UserError(
            f"{name} is not a readable image ({', '.join(_SUFFIXES)}). Convert or replace it."
        ) from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise _too_large(name) from None
    except _DECODER_ERRORS as error:
        raise UserError(f"{name} cannot be read ({error}). Replace the file.") from None


def _too_large(name: str) -> UserError:
    return UserError(f"{name} has more than {MAX_PIXELS:,} pixels. Cut it into smaller images.")


def _vet(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    if image.format == "TIFF" and getattr(image, "is_animated", False) and image.tell() == 0:
        size = image.size
        image.seek(1)
        is_stack = image.size == size  # a smaller second page is a preview
        image.seek(0)
        if is_stack:
            raise UserError(f"{name} is a stack of {image.n_frames} pages or bands; {_BANDS}.")  # type: ignore[attr-defined]


def _vet_tiff_bands(file: IO[bytes], name: str) -> None:
    """Refuse multispectral TIFFs, which Pillow either cannot identify or cuts to three bands."""
    header = file.read(16)
    if header[:4] in TiffImagePlugin.PREFIXES:
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2] == 43 else header[:8])
        file.seek(tags.next)
        with warnings.catch_warnings(action="ignore"):
            tags.load(file)
        bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        if bands > 4 or 0 in tags.get(TiffImagePlugin.EXTRASAMPLES, ()):  # 0: not alpha
            raise UserError(f"{name} has {bands} bands; {_BANDS}.")
    file.seek(0)


def _pixels(image: Image.Image) -> np.ndarray:
    """Upright grey, RGB or RGBA pixels at the file's own depth."""
    orientation = pending_orientation(image)
    if is_deep_colour(image):
        import cv2

        file = image.fp  # type: ignore[attr-defined]
        file.seek(0)
        pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise ValueError("its 16-bit data is damaged")
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    elif image.mode.startswith(("I", "F")):
        pixels = np.array(image)
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        pixels = np.array(image if image.mode == mode else image.convert(mode))
    return exif_transpose(pixels, orientation)


def _to_rgb(pixels: np.ndarray, name: str) -> np.ndarray:
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
        raise UserError(
            f"{name} is {pixels.dtype} of shape {pixels.shape}. Pass numbers shaped (H, W, 3)."
        )
    pixels = np.atleast_3d(pixels)
    height, width, bands = pixels.shape
    if bands not in (1, 3, 4):
        raise UserError(f"{name} has {bands} bands (its shape is {pixels.shape}); {_BANDS}.")
    if height * width > MAX_PIXELS:
        raise _too_large(name)
    rgb = _to_8_bits(pixels[..., :3])
    if bands == 1:
        return rgb.repeat(3, axis=2)
    if bands == 4 and (alpha := _to_8_bits(pixels[..., 3])).min() < 255:
        # As a labelling tool shows it: a black drawing on a clear ground would otherwise vanish.
        page = Image.new("RGB", (width, height), "white")
        page.paste(Image.fromarray(rgb), mask=Image.fromarray(alpha))
        return np.array(page)
    return np.ascontiguousarray(rgb)


def _to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale by the bit depth that the values fill, or stretch them if they lie in a narrow band."""
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float32)
    finite = np.isfinite(values)
    low = float(values.min(where=finite, initial=np.inf))
    high = float(values.max(where=finite, initial=-np.inf))
    if not finite.any():
        return np.zeros(pixels.shape, np.uint8)
    is_unit = pixels.dtype.kind in "bf" and high <= 1
    top = 1 if is_unit else 2 ** max(int(high).bit_length(), 8) - 1
    is_narrow = top > 255 and high - low < top / 8
    bottom, span = (low, high - low) if high > low and (low < 0 or is_narrow) else (0, top)
    values[~finite] = bottom
    return ((values - bottom) * (255 / span)).round().clip(0, 255).astype(np.uint8)
