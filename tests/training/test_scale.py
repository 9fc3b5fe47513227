"""Large and crowded images: the recipe's choice, its crops, and what the checkpoint keeps."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image

import swin_mm
from swin_mm.data import read_dataset


def write_scene(folder, name, size, side, count, seed=0):
    """Bright squares in the cells of a grid, labelled in LabelMe's form."""
    folder.mkdir(parents=True, exist_ok=True)
    random, pixels = np.random.default_rng(seed), np.zeros(size[::-1], np.uint8)
    cells = np.mgrid[0 : size[0] - 2 * side + 1 : 2 * side, 0 : size[1] - 2 * side + 1 : 2 * side]
    corners = random.permutation(cells.reshape(2, -1).T)[:count]
    shapes = []
    for x, y in (corners + random.integers(1, side - 1, corners.shape)).tolist():
        pixels[y : y + side, x : x + side] = 255
        points = [[x, y], [x + side, y], [x + side, y + side], [x, y + side]]
        shapes.append(dict(label="cell", points=points))
    Image.fromarray(pixels).save(folder / f"{name}.png", compress_level=1)
    (folder / f"{name}.json").write_text(json.dumps(dict(imagePath=f"{name}.png", shapes=shapes)))
    return pixels


def training_set(config):
    with DefaultScope.overwrite_default_scope(config.default_scope):
        return DATASETS.build(config.train_dataloader.dataset)


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    write_scene(folder := tmp_path_factory.mktemp("huge"), "a", (4000, 3000), 8, 300)
    return folder


def test_small_objects_get_tiles_unless_a_flag_says_otherwise(huge, shapes):
    config = swin_mm.make_config("mask-rcnn_swin-t", huge)
    assert config.train_dataloader.dataset.pipeline[0].zoom >= 1 and config.tile
    assert swin_mm.make_config("mask-rcnn_swin-t", huge, tile=320).tile == 320
    for data, flags in ((shapes, {}), (huge, {"tile": "off"}), (huge, {"size": 256})):
        assert swin_mm.make_config("mask-rcnn_swin-t", data, **flags).tile is None


def test_one_image_is_split_by_region(huge):
    (train,), (val,) = read_dataset(huge).splits.values()
    assert train.part[0] == (0, 0, train.width, 3000)
    assert val.part[0] == (train.width, 0, 4000, 3000)
    assert sum(one.area for one in (*train.instances, *val.instances)) == 300 * 64
    assert len(val.instances) == pytest.approx(60, abs=3)


@pytest.mark.parametrize("name", ["mask-rcnn_swin-t", "upernet_swin-t"])
def test_an_epoch_covers_the_area_in_crops_whose_labels_fit(name, huge):
    dataset = training_set(swin_mm.make_config(name, huge, tile=256, flip="all"))
    assert len(dataset) == pytest.approx(0.8 * 4000 * 3000 / 256**2, rel=0.15)
    dataset[0], np.random.seed(0), tracemalloc.start()
    shared = either = 0
    for item in map(dataset.__getitem__, range(0, len(dataset), 3)):
        sample, bright = item["data_samples"], item["inputs"][0].numpy() > 127
        if "upernet" in name:
            labelled = sample.gt_sem_seg.data[0].numpy() == 1
            bright = item["inputs"][0].numpy() > item["inputs"][0].min().item() + 40
        else:
            labelled = sample.gt_instances.masks.masks.any(axis=0)
        shared, either = shared + (bright & labelled).sum(), either + (bright | labelled).sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shared / either > 0.8 and peak < 4000 * 3000


def test_a_crowd_is_counted_beyond_the_caps_and_test_scores_what_predict_does(
    tiny_config, tmp_path
):
    for n in range(5):
        write_scene(tmp_path / "data" / ("train" if n else "val"), n, (192, 192), 16, 16, n)
    config = tiny_config("mask-rcnn_swin-t")
    config.model.backbone.depths = [1, 1, 1, 1]
    options = {"val_loss": False, "train_cfg.val_interval": 99, "optim_wrapper.optimizer.lr": 3e-3}
    options |= {"model.test_cfg.rcnn.max_per_img": 24}
    settings = dict(tile=64, epochs=5, seed=0, cfg_options=options)
    run = swin_mm.train(config, tmp_path / "data", work_dir=tmp_path / "run", **settings)
    assert run.metrics["coco/segm_mAP_50"] > 0.8
    assert swin_mm.test(run.checkpoint) == run.metrics

    predictor = swin_mm.Predictor(run.checkpoint)
    assert predictor.tile == 64
    assert predictor.min_score == torch.load(run.checkpoint)["meta"]["min_score"] != 0.3
    details = json.loads((run.work_dir / "details.json").read_text())
    assert details["counts"][0]["found"] == len(predictor(tmp_path / "data/val/0.png").confident())
    assert "count error" in (run.work_dir / "report.html").read_text()

    crowd = write_scene(tmp_path, "crowd", (320, 320), 16, 100, 9)
    for tile in (None, 1024):
        found = swin_mm.Predictor(run.checkpoint, tile=tile)(crowd).confident()
        assert len(found) == pytest.approx(100, abs=15)


@pytest.mark.parametrize("name", ["mask-rcnn_swin-t", "upernet_swin-t"])
def test_a_mosaic_joins_several_images_with_their_labels(name, tmp_path):
    """Each image's squares have their own brightness, and their own class."""
    levels = [100, 150, 200, 250]
    for n, level in enumerate(levels * 2):
        folder, size = tmp_path / ("train" if n < 4 else "val"), (200 + 20 * n, 170)
        pixels = write_scene(folder, n, size, 28, 6, n)
        Image.fromarray(pixels // 255 * np.uint8(level)).save(folder / f"{n}.png")
        labels = folder / f"{n}.json"
        labels.write_text(labels.read_text().replace("cell", f"level {level}"))
    scale = dict(tile=160) if "upernet" in name else dict(size=192)
    config = swin_mm.make_config(name, tmp_path, epochs=1, flip="all", **scale)
    config.train_dataloader.dataset.pipeline[0].mosaic = 0.8
    dataset = training_set(config)
    by_label = np.array([int(one[-3:]) if " " in one else 0 for one in dataset.metainfo["classes"]])
    np.random.seed(0)
    shared, either, kinds, sides = 0, 0, [], []
    for n in range(40):
        sample, image = (item := dataset[n % 4])["data_samples"], item["inputs"][0].numpy()
        if "upernet" in name:
            painted = by_label[sample.gt_sem_seg.data[0].numpy()]
        else:
            objects = sample.gt_instances
            painted = np.tensordot(by_label[objects.labels.numpy()], objects.masks.masks, 1)
            boxes = objects.bboxes
            assert (boxes - objects.masks.get_bboxes("hbox").tensor).abs().max() <= 1
            sides += (boxes[:, 2:] - boxes[:, :2]).amax(dim=1).tolist()
        is_flat = np.isin(image, [0, *levels])  # not an edge, which resizing blends
        shared += (is_flat & (painted == image) & (image > 0)).sum()
        either += (is_flat & (painted + image > 0)).sum()
        kinds.append(len(np.unique(painted)) - 1)
    assert shared / either > 0.97 and max(kinds) >= 3
    if sides:  # whole squares have 19 to 30 pixels, but for those of mosaics
        assert min(kinds) == 1 and np.percentile(sides, 25) < 16 < np.percentile(sides, 90)


@pytest.mark.parametrize(
    ("sides", "count", "flags", "mosaic", "anchor"),
    [
        ((24, 48), 4, {}, 0.85, 12),
        ((24, 48), 4, {"tile": 128}, 0, 24),
        ((24, 26), 4, {}, 0, 24),
        ((12, 24), 4, {}, 0, 12),
        ((20, 40), 30, {}, 0, 20),
    ],
    ids=["varied", "tiles", "steady", "small", "many"],
)
def test_only_objects_that_vary_in_size_and_are_large_and_few_are_halved(
    sides, count, flags, mosaic, anchor, tmp_path
):
    for n in range(7):
        write_scene(tmp_path / ("train" if n else "val"), n, (256, 256), sides[n % 2], count, n)
    config = swin_mm.make_config("mask-rcnn_swin-t", tmp_path, **flags)
    assert config.train_dataloader.dataset.pipeline[0].get("mosaic", 0) == mosaic
    assert 4 * config.model.rpn_head.anchor_generator.scales[0] == anchor
