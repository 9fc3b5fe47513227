"""The one image loader of training and prediction."""

import base64
import io
import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from swin_mm.data import tiff
from swin_mm.data.bands import Pixels, to_rgb
from swin_mm.errors import UserError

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
PHOTO = 3, "uint8"
_STRIP_PIXELS = 1 << 22

type Source = str | os.PathLike[str] | Image.Image | np.ndarray | bytes | IO[bytes]


DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, KeyError, TypeError, struct.error)

# Pillow's own guard would refuse aerial images that tiling handles; `open_image` enforces ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class ImageInfo(NamedTuple):
    """What is known of an image without its pixels."""

    width: int  # upright
    height: int
    orientation: int  # EXIF, 1 to 8
    fingerprint: int  # equal for equal files
    kind: tuple[int, str]  # the bands and their type; `PHOTO` for anything of 8 bits but a TIFF


def load_image(source: Source) -> np.ndarray:
    """Return a file, its bytes, a PIL image or an RGB array as upright (H, W, 3) uint8 RGB."""
    return to_rgb(read_pixels(source))


def read_pixels(source: Source) -> Pixels:
    """An image's upright values as they are stored, in all of its bands."""
    if isinstance(source, np.ndarray):
        if source.ndim not in (2, 3) or not source.size or source.dtype.kind not in "buif":
            raise UserError(
                f"the array is {source.dtype} of shape {source.shape}. "
                "Pass numbers shaped (H, W, 3)."
            )
        _vet_size(source.shape[0], source.shape[1], "the array")
        return Pixels(np.atleast_3d(source), "the array")
    if isinstance(source, Image.Image):
        name = str(getattr(source, "filename", "") or "the PIL image")
        with _named_errors(name):
            _vet(source, name)
            return Pixels(_pixels(source), name)
    if hasattr(source, "read") and not isinstance(source := source.read(), bytes):
        raise UserError("The file object gives text. Open it in binary mode, 'rb'.")
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise UserError(
            "An image is a path, bytes, a file object, a PIL image or an array, "
            f"not a {type(source).__name__}."
        )
    is_path = isinstance(source, str | os.PathLike)
    name = str(source) if is_path else "the image in memory"
    with _open(Path(name), None if is_path else source) as (file, stored):
        if stored:
            pixels = stored.read()
            return pixels._replace(values=exif_transpose(pixels.values, stored.orientation))
        with _with_pillow(file, name) as image:
            return Pixels(_pixels(image), name)


def probe_image(path: Path) -> ImageInfo:
    """Check that a file is whole, decoding it only where its format has no cheaper proof."""
    with _open(path) as (file, stored):
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1024, 0))
        fingerprint = size << 32 | zlib.crc32(tail := file.read())
        if stored:
            width, height = stored.size[:: 1 if stored.orientation > 4 else -1]
            return ImageInfo(width, height, stored.orientation, fingerprint, stored.kind)
        with _with_pillow(file, str(path)) as image:
            orientation, kind = _orientation(image), PHOTO
            width, height = image.size[:: -1 if pending_orientation(image) > 4 else 1]
            if image.mode.startswith(("I", "F")) or is_deep_colour(image):
                kind = min(len(image.getbands()), 3), "float32" if image.mode == "F" else "uint16"
            if image.format == "PNG":
                image.verify()
            elif not (image.format in ("JPEG", "MPO") and tail.endswith(b"\xff\xd9")):
                image.load()
    return ImageInfo(width, height, orientation, fingerprint, kind)


def nodata_of(path: str | Path) -> float | None:
    with _open(Path(path)) as (_, stored):
        return stored.nodata if stored else None


def load_grey(path: Path, side: int) -> np.ndarray:
    """An image's upright float32 grey values, perhaps shrunk, but not below `side` pixels."""
    with _open(path) as (file, stored), ExitStack() as stack:
        if not stored:
            image = stack.enter_context(_with_pillow(file, str(path)))
            image.draft("L", (side, side))  # a JPEG is then decoded only in part
        pixels = (read_pixels(path).values if stored else _pixels(image))[..., :3]
    step = max(1, min(pixels.shape[:2]) // (4 * side))
    values = np.nan_to_num(pixels[::step, ::step].astype(np.float32)).clip(-1e30, 1e30)
    return values @ np.ones(pixels.shape[2], np.float32)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open a file with Pillow, which would cut a multispectral TIFF to three bands."""
    with _open(path) as (file, stored):
        if stored and stored.kind[0] - stored.has_alpha not in (1, 3):
            raise UserError(f"{path} has {stored.kind[0]} bands. Save it as grey or RGB.")
        with _with_pillow(file, str(path)) as image:
            yield image


@contextmanager
def _open(path: Path, content: Any = None) -> Iterator[tuple[IO[bytes], tiff.Tiff | None]]:
    """An image file, or the image inside a LabelMe file. Any failure names the file."""
    with (
        _named_errors(str(path)),
        path.open("rb") if content is None else io.BytesIO(content) as stored,
    ):
        file: IO[bytes] = stored
        if path.suffix.lower() == ".json":
            file = io.BytesIO(base64.b64decode(json.load(stored)["imageData"]))
        if path.suffix.lower() in _UNREAD.split():  # raw files hold a TIFF of their preview
            raise UnidentifiedImageError
        with tiff.open_tiff(file, str(path)) as found:
            if found:
                _vet_size(*found.size, str(path))
            yield file, found


@contextmanager
def _with_pillow(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    with Image.open(file, formats=[*_SUFFIXES]) as image:
        _vet(image, name)
        # The other frames of a camera's MPO or of a TIFF are previews.
        if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
            raise UserError(f"{name} is an animation. Save each frame as an image.")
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
    except DECODER_ERRORS as error:
        raise UserError(f"{name} cannot be read ({error}). Replace the file.") from None


def _too_large(name: str) -> UserError:
    return UserError(f"{name} has more than {MAX_PIXELS:,} pixels. Cut it into smaller images.")


def _vet_size(height: int, width: int, name: str) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(name)


def _vet(image: Image.Image, name: str) -> None:
    _vet_size(image.height, image.width, name)
    if image.format == "TIFF" and getattr(image, "is_animated", False) and image.tell() == 0:
        size = image.size
        image.seek(1)
        is_stack = image.size == size  # a smaller second page is a preview
        image.seek(0)
        if is_stack:
            raise UserError(f"{name} is a stack of {image.n_frames} pages. Save each as an image.")  # type: ignore[attr-defined]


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
        pixels = np.array(image)[..., None]
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
        # Pillow would make two more whole copies.
        for top in range(0, image.height, rows := _STRIP_PIXELS // image.width + 1):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            pixels[top : top + rows] = np.asarray(strip.convert(mode))
    return exif_transpose(pixels, orientation)
