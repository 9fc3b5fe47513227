"""The mark by which the images that we write are told from a user's own."""

from pathlib import Path

from PIL import Image, PngImagePlugin

from swin_mm.data.images import DECODER_ERRORS
from swin_mm.data.video import comment_of, is_video
from swin_mm.errors import UserError
from swin_mm.files import atomic_write

SIGNATURE = "Predicted by swin_mm"  # the comment in every image file that we write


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
    if is_video(path):
        return comment_of(path) == SIGNATURE
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            return image.info.get("comment") in (SIGNATURE, SIGNATURE.encode())
    except (*DECODER_ERRORS, Image.DecompressionBombError):
        return False


def refuse_unsigned(path: Path, flag: str) -> None:
    """Our own images may be replaced. Others, such as a dataset's true masks, may not."""
    if path.exists() and not is_signed(path):
        raise UserError(
            f"{path} would be overwritten, and it is not an earlier prediction or sheet of ours. "
            f"Choose another {flag}."
        )
