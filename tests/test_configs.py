"""The published recipes, against the figures of the papers and their official configs."""

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, DefaultScope
from PIL import Image

from swin_mm import UserError, catalog
from swin_mm.openmmlab.config import load_config

# Millions of parameters in the papers' tables, which round or cut them.
PAPERS = {
    "mask-rcnn": dict(t=48, s=69),
    "cascade-mask-rcnn": dict(t=86, s=107, b=145),
    "upernet": dict(t=60, s=81, b=121, l=234),
}


def build(config):
    with DefaultScope.overwrite_default_scope(config.default_scope):
        return MODELS.build(config.model)


def test_the_catalog_lists_every_config():
    files = {path for path in catalog.CONFIGS.glob("*/*.py") if path.parent.name != "_base_"}
    assert files == set(map(catalog.config_path, catalog.MODELS))
    with pytest.raises(UserError, match="Did you mean upernet_swin-t"):
        catalog.config_path("upernet-swin_t")


@pytest.mark.parametrize("name", catalog.MODELS)
def test_parameter_counts_and_backbones(name):
    config = load_config(name)
    with torch.device("meta"):
        model = build(config)
    millions = sum(p.numel() for p in model.parameters()) / 1e6
    head, backbone = name.split("_")[:2]
    family, size = backbone.split("-")
    assert round(millions) == catalog.MODELS[name].parameters
    assert type(model.backbone).__name__.lower() == f"{family}transformer"
    if head in PAPERS:
        assert millions == pytest.approx(PAPERS[head][size], abs=1)
    if family == "swin":
        words = dict(t="tiny", s="small", b="base", l="large")
        assert f"timm/swin_{words[size]}_" in config.model.backbone.init_cfg.checkpoint


@pytest.mark.parametrize("name", ["cascade-mask-rcnn_swin-t", "upernet_shuffle-t"])
@pytest.mark.parametrize("paramwise", [None, dict(custom_keys=dict(backbone=dict(lr_mult=0.1)))])
def test_weight_decay_skips_exactly_the_norms_and_bias_tables(tiny_config, name, paramwise):
    config = tiny_config(name)
    model = build(config)
    config.optim_wrapper.paramwise_cfg = paramwise
    optimizer = build_optim_wrapper(model, config.optim_wrapper).optimizer
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    optimizer.step()  # with no gradient, only decay moves a weight
    parameters = dict(model.named_parameters())
    for key, parameter in parameters.items():
        is_norm = parameters.get(key.rpartition(".")[0] + ".weight", parameter).ndim == 1
        assert parameter.eq(1).all() == (is_norm or key.endswith("bias_table")), key


@pytest.mark.parametrize(("name", "short"), [("upernet_swin-t", 512), ("upernet_swin-l", 640)])
def test_multi_scale_testing_scales_the_test_size_not_the_image(name, short, tmp_path):
    Image.new("RGB", (60, 30)).save(tmp_path / "image.png")
    Image.new("L", (60, 30), 1).save(tmp_path / "labels.png")
    sample = dict(
        img_path=tmp_path / "image.png",
        seg_map_path=tmp_path / "labels.png",
        seg_fields=[],
        reduce_zero_label=True,
    )
    config = load_config(name)
    with DefaultScope.overwrite_default_scope("mmseg"):
        views = Compose(config.tta_pipeline)(dict(sample))
        single = Compose(config.test_dataloader.dataset.pipeline)(dict(sample))
        crop = Compose(config.train_dataloader.dataset.pipeline)(dict(sample))
    assert [view.shape[1] for view in views["inputs"]] == list(
        np.repeat(np.arange(2, 8) * short // 4, 2)
    )
    assert [view.flip for view in views["data_samples"]] == [False, True] * 6
    assert single["inputs"].shape == (3, short, 2 * short)
    assert crop["inputs"].shape[2] == short


@pytest.mark.parametrize(
    ("name", "drop_path", "rate", "decay", "length"),
    [
        ("mask-rcnn_swin-t_fpn_1x", 0.1, 1e-4, 0.05, 12),
        ("mask-rcnn_swin-s", 0.2, 1e-4, 0.05, 36),
        ("cascade-mask-rcnn_swin-b", 0.3, 1e-4, 0.05, 36),
        ("upernet_swin-b", 0.3, 6e-5, 0.01, 160_000),
    ],
)
def test_recipes(name, drop_path, rate, decay, length):
    config = load_config(name)
    optimizer, loop = config.optim_wrapper.optimizer, config.train_cfg
    assert (optimizer.type, optimizer.lr, optimizer.weight_decay) == ("AdamW", rate, decay)
    assert (config.model.backbone.drop_path_rate, config.effective_batch_size) == (drop_path, 16)
    assert loop.get("max_epochs", loop.get("max_iters")) == length
