"""Images that are not 8-bit photos."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import swin_mm
from swin_mm.data import load_image, read_dataset
from swin_mm.data.bands import for_model
from swin_mm.data.images import probe_image, read_pixels
from swin_mm.errors import UserError
from swin_mm.finetune.bands import fit_bands

CUBE = np.random.default_rng(0).integers(0, 4000, (40, 56, 5), np.uint16)
PAGES, RAMP = CUBE.transpose(2, 0, 1), np.tile(np.linspace(0, 1, 64), (64, 1))
PLAIN = dict(photometric="minisblack")


def nodata(value):
    return dict(extratags=[(42113, "s", 0, repr(value), True)])


@pytest.mark.parametrize(
    ("values", "how"),
    [
        (CUBE, dict(PLAIN, planarconfig="contig")),
        (CUBE, dict(PLAIN, planarconfig="contig", tile=(16, 16), compression="lzw", predictor=2)),
        (PAGES, dict(PLAIN, planarconfig="separate", compression="zstd", bigtiff=True)),
        (PAGES.astype(np.float32), dict(PLAIN, planarconfig="separate", byteorder=">")),
        (PAGES, dict(imagej=True, metadata=dict(axes="CYX"))),
        (PAGES, dict(ome=True, metadata=dict(axes="CYX"))),
    ],
)
def test_bands_are_read_however_they_are_stored(tmp_path, values, how):
    tifffile.imwrite(path := tmp_path / "a.tif", values, **how)
    assert np.array_equal(read_pixels(path).values, CUBE)
    assert probe_image(path)[:2] == (56, 40)


@pytest.mark.parametrize(("axes", "named"), [("ZYX", "5 Z slices"), ("TYX", "5 time points")])
def test_stacks_are_refused_by_name(tmp_path, axes, named):
    tifffile.imwrite(path := tmp_path / "a.tif", PAGES, imagej=True, metadata=dict(axes=axes))
    with pytest.raises(UserError, match=named):
        probe_image(path)


@pytest.mark.parametrize(
    ("values", "missing"),
    [
        ((100 + 30 * RAMP).astype(np.float32), -9999),
        (RAMP.astype(np.float32), float(np.finfo(np.float32).min)),
        ((200 + 3000 * RAMP).astype(np.uint16), 65535),
    ],
)
def test_no_data_and_hot_pixels_leave_the_contrast_alone(tmp_path, values, missing):
    edged, hot = values.copy(), values.copy()
    edged[:4, :4], hot[2, 2] = missing, 65535
    tifffile.imwrite(tmp_path / "a.tif", edged, **nodata(missing))
    for source in (tmp_path / "a.tif", hot):
        assert np.array_equal(load_image(source)[4:], load_image(values)[4:])


def write_set(files, image, **how):
    for split, count in (("train", 4), ("val", 1)):
        for n in range(count):
            tifffile.imwrite(files.path(f"images/{split}/{n}.tif"), image(n), **how)
            files.mask(f"masks/{split}/{n}.png", [0, 1], image(n).shape[1::-1])
    return read_dataset(files.root)


def test_a_value_means_the_same_in_every_image(files):
    def heights(n):
        values = (100 * n + 100 * RAMP).astype(np.float32)
        values[:4, :4], values[9, 9] = -9999, 1e6
        return values

    bands = fit_bands(write_set(files, heights, **nodata(-9999)))
    assert (*bands["low"], *bands["high"]) == pytest.approx((0, 400), abs=1)
    loaded = for_model(read_pixels(files.root / "images/train/2.tif"), bands)
    assert loaded[20, [0, -1], 0] == pytest.approx([127.5, 191.25], abs=1)
    assert not loaded[:4, :4].any()


@pytest.mark.parametrize(("fourth", "count"), [((12, 170), 4), ((0, 255), None)])
def test_a_fourth_band_is_transparency_only_if_it_is_all_or_nothing(files, fourth, count):
    pixels = np.full((48, 64, 4), (23, 50, 71, fourth[0]), np.uint8)
    pixels[:, 32:, 3] = fourth[1]
    bands = fit_bands(write_set(files, lambda _: pixels, extrasamples=["unassalpha"]))
    assert (bands and len(bands["low"])) == count
    loaded = for_model(read_pixels(files.root / "images/val/0.tif"), bands)
    assert loaded[0, 0].tolist() == ([23, 50, 71, 12] if count else [255] * 3)


@pytest.mark.parametrize("tile", [None, 64])
def test_five_bands_train_and_predict_by_their_absolute_values(files, tiny_config, tmp_path, tile):
    """Only the last band's level tells the classes apart, and each image holds one class."""

    def image(label):
        values = np.random.default_rng(label).integers(0, 300, (64, 64, 5), np.uint16)
        return values + np.uint16([0, 0, 0, 0, 1000 + 2000 * (label % 2)])

    for n in range(22):
        split = "train" if n < 20 else "val"
        how = dict(PLAIN, planarconfig="contig")
        tifffile.imwrite(files.path(f"images/{split}/{n}.tif"), image(n), **how)
        files.mask(f"masks/{split}/{n}.png", [n % 2], (64, 64))
    config, options = tiny_config("upernet_swin-t"), {"report": False, "train_cfg.val_interval": 9}
    config.model.backbone.depths = [1, 1, 1, 1]
    options["optim_wrapper.optimizer.lr"] = 2e-3
    settings = dict(size=64, tile=tile, epochs=3, batch_size=4, seed=0, cfg_options=options)
    run = swin_mm.train(config, files.root, work_dir=tmp_path / "run", **settings)
    predictor = swin_mm.Predictor(run.checkpoint)
    assert run.metrics["mIoU"] > 90
    assert [round(predictor(image(n)).labels.mean()) for n in (30, 31)] == [0, 1]
    with pytest.raises(UserError, match="3 bands of uint8, and the model takes 5 of uint16"):
        predictor(Image.new("RGB", (64, 64)))
