from copy import deepcopy
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import MODELS, DefaultScope

import swin_mm
from swin_mm import weights

META = {"classes": ("cat", "dog", "Vögel"), "class_ids": (3, 7, 200)}


def paint(seed, height=90, width=120):
    coarse = np.random.default_rng(seed).integers(
        0, 256, (height // 10 + 1, width // 10 + 1, 3), np.uint8
    )
    return cv2.resize(coarse, (width, height))


def build(config):
    with DefaultScope.overwrite_default_scope(config.default_scope):
        return MODELS.build(deepcopy(config.model)).eval()


@pytest.fixture(scope="session")
def photo():
    """photo(seed, height, width): an RGB image of coloured blotches."""
    return paint


@pytest.fixture(scope="session")
def small_config(tiny_config):
    """A tiny model that resizes images to fit 160×96 and finds at most 12 objects."""

    def make(name):
        config = tiny_config(name)
        if "swin" in name:
            config.model.backbone.depths = [2, 1, 1, 1]
        for step in config.test_dataloader.dataset.pipeline:
            if step["type"] == "Resize":
                step["scale"] = (160, 96)
        if "roi_head" in config.model:
            config.model.test_cfg.rcnn.max_per_img = 12
        return config

    return make


@pytest.fixture(scope="session")
def save_checkpoint():
    """Saves random weights for a config, scaled so that the output depends on the image."""

    def save(config, path, meta=META, stamped=True):
        torch.manual_seed(0)
        model = build(config)
        state = model.state_dict()
        for key, value in state.items():
            if (
                value.ndim > 1
                and value.is_floating_point()
                and "_reg" not in key.replace("rpn_reg", "")
            ):
                value.normal_(std=(1 / value[0].numel()) ** 0.5)
            elif key.endswith(("conv_seg.bias", "conv_logits.bias")):
                value.zero_()
        with torch.no_grad():  # without real statistics, Shuffle's activations explode
            for _ in range(8 * ("Shuffle" in config.model.backbone.type)):
                model.backbone.train()(torch.randn(2, 3, 64, 64))
        meta = {"dataset_meta": dict(meta)} if stamped else dict(meta)
        if stamped:
            weights.stamp(meta, config)
        torch.save({"state_dict": state, "meta": meta}, path)
        return path

    return save


@pytest.fixture(scope="session")
def checkpoint(small_config, save_checkpoint, tmp_path_factory):
    """checkpoint(name): a tiny model in our own format."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return cache(lambda name: save_checkpoint(small_config(name), folder / f"{name}.pth"))


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory, onnxruntime):
    """exported(name): `checkpoint(name)` as an ONNX file."""
    return cache(
        lambda name: swin_mm.export(
            checkpoint(name), tmp_path_factory.mktemp("onnx") / "model.onnx"
        )
    )


@pytest.fixture(scope="session")
def as_stock():
    """A copy of a config with mmdet's or mmseg's own classes in place of ours."""

    def strip(part):
        if isinstance(part, dict):
            if "type" in part and part["type"] != "swin_mm.ShuffleTransformer":
                part["type"] = part["type"].removeprefix("swin_mm.")
            part = list(part.values())
        for item in part if isinstance(part, list) else ():
            strip(item)

    def convert(config):
        config = deepcopy(config)
        strip(config.model)
        return config

    return convert


@pytest.fixture(scope="session")
def stock_prediction(as_stock):
    """What the stock modules and test pipeline make of a checkpoint and an image file."""

    def run(config, checkpoint, path):
        model = build(as_stock(config))
        state = torch.load(checkpoint, weights_only=True)["state_dict"]
        torch.nn.Module.load_state_dict(model, state, strict=True)
        steps = [
            s for s in config.test_dataloader.dataset.pipeline if s["type"] != "LoadAnnotations"
        ]
        with DefaultScope.overwrite_default_scope(config.default_scope), torch.no_grad():
            return model.test_step(
                pseudo_collate([Compose(steps)({"img_path": str(path), "img_id": 0})])
            )[0]

    return run
