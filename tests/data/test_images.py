import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from swin_mm.data import load_image
from swin_mm.data.images import probe_image
from swin_mm.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif", ".bmp"])
def test_file_pil_image_and_array_agree(tmp_path, suffix):
    path = tmp_path / f"é{suffix}"
    Image.fromarray(RGB).save(path, lossless=True)
    with Image.open(path) as opened:
        for source in (path, str(path), opened, RGB):
            assert np.array_equal(load_image(source), RGB)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    image = Image.fromarray(RGB)
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / f"a{suffix}", exif=image.getexif(), lossless=True)
    upright = np.asarray(ImageOps.exif_transpose(image))
    opened = Image.open(path)
    for source in (path, opened, opened):
        assert np.array_equal(load_image(source), upright)
    info = probe_image(path)
    assert (info.height, info.width, info.orientation) == (*upright.shape[:2], orientation)


def test_grey_cmyk_and_transparency(tmp_path):
    assert np.array_equal(load_image(Image.fromarray(RGB[..., 0])), RGB[..., [0, 0, 0]])
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "red.jpg")
    assert load_image(tmp_path / "red.jpg")[0, 0] == pytest.approx([255, 0, 0], abs=2)
    drawing = np.zeros((1, 2, 4), np.uint8)
    drawing[0, 1, 3] = 255
    assert load_image(Image.fromarray(drawing)).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("is_grey", [True, False])
@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_16_bits_keep_their_contrast(tmp_path, suffix, is_grey, top):
    expected = RGB[..., [0, 0, 0]] if is_grey else RGB
    deep = (expected * (top / 255)).round().astype(np.uint16)
    cv2.imwrite(path := str(tmp_path / f"a{suffix}"), deep[..., 0] if is_grey else deep[..., ::-1])
    with Image.open(path) as opened:
        for source in (path, opened, deep):
            assert np.array_equal(load_image(source), expected)


def test_a_narrow_band_of_values_is_stretched():
    thermal = np.array([[29000, 29400, 31000]], np.uint16)
    assert load_image(thermal)[0, :, 0].tolist() == [0, 51, 255]
    assert load_image(np.array([[np.nan, 0.2, 1.0]]))[0, :, 0].tolist() == [0, 51, 255]


def test_other_band_counts_are_refused_by_name(tmp_path):
    Image.frombytes("RGBX", (20, 12), RGB[..., [0, 1, 2, 0]].tobytes()).save(
        tmp_path / "infrared.tif"
    )
    with pytest.raises(UserError, match=r"infrared\.tif has 4 bands"):
        load_image(tmp_path / "infrared.tif")
    tifffile.imwrite(path := tmp_path / "eight.tif", RGB[..., [0] * 8], planarconfig="contig")
    with pytest.raises(UserError, match=r"eight\.tif has 8 bands"):
        load_image(path)
    page = Image.fromarray(RGB[..., 0])
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page] * 4)
    with pytest.raises(UserError, match="stack of 5"):
        load_image(tmp_path / "stack.tif")
    with pytest.raises(UserError, match="20 bands"):
        load_image(RGB.transpose(2, 0, 1))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp"])
@pytest.mark.parametrize("read", [load_image, probe_image])
def test_a_truncated_file_is_named(tmp_path, suffix, read):
    Image.fromarray(np.tile(RGB, (8, 8, 1))).save(path := tmp_path / f"cut{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match="cut"):
        read(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [25_000, 100_000])
def test_the_pixel_limit_is_read_from_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UserError, match="more than 500,000,000 pixels"):
        load_image(path)
