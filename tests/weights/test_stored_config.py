"""The config in a checkpoint builds its model, and can do nothing else."""

import copy
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config

from swin_mm import UserError
from swin_mm.openmmlab.config import load_config
from swin_mm.weights import stamp, stored_config


def stamped(config):
    stamp(meta := {}, config)
    return {"state_dict": {"w": torch.ones(1)}, "meta": meta}


@pytest.fixture(scope="module")
def detector(tiny_config):
    return tiny_config("mask-rcnn_swin-t").to_dict()


def changed(config, changes):
    config = Config(copy.deepcopy(config))
    config.merge_from_dict(changes)
    return config


@pytest.mark.parametrize("name", ["cascade-mask-rcnn_swin-t", "upernet_shuffle-t"])
def test_our_configs_come_back(name):
    config = load_config(name)
    config.model.backbone.init_cfg = None
    stored, config = stored_config(stamped(config)), config.to_dict()
    assert stored["model"] == config["model"]
    assert stored["test_dataloader"]["dataset"]["data_root"] == config["data_root"]
    assert stored["test_evaluator"] == config["test_evaluator"]
    steps = [part["test_dataloader"]["dataset"]["pipeline"] for part in (stored, config)]
    assert steps[0] == steps[1]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.neck.type", "planted"),
        ("model.neck.type", "planted.Neck"),
        ("model.neck.type", "swin_mm.planted"),
        ("model.neck.type", "mmdet.os"),
        ("model.neck._scope_", "planted"),
        ("default_scope", "planted"),
        ("model.test_cfg.rcnn.nms.type", "__import__('planted')"),
        ("model.test_cfg.rpn.nms.type", "FPN"),
        ("model.roi_head.bbox_roi_extractor.roi_layer.type", "FPN"),
        ("model.rpn_head.bbox_coder.type", "CameraMotionCompensation"),
        ("model.type", "Detectron2Wrapper"),
        ("model.neck", dict(type="ConvModule", padding_mode="planted")),
        ("model.neck.norm_cfg", [("type", "planted")]),
        ("test_pipeline", [dict(type="RandomResize", resize_type="planted")]),
        ("model.neck.weights", "planted.pkl"),
        ("model.neck", {"a': __import__('planted'), 'b": 1}),
        ("test_dataloader.dataset.pipeline", [dict(type="planted.Step")]),
        ("test_dataloader.dataset.pipeline", [dict(type="Albu", transforms=[])]),
        ("test_dataloader.dataset.ann_file", "http://planted.invalid/a.json"),
        ("tta_pipeline", [dict(type="TestTimeAug", transforms=[[dict(type="planted")]])]),
    ],
)
def test_a_foreign_name_is_refused_unimported(key, value, detector, tmp_path, monkeypatch):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"stored config (names|has).*--model"):
        stored_config(stamped(changed(detector, {key: value})))
    assert "planted" not in sys.modules


def test_what_prediction_does_not_need_is_left_out(detector):
    planted = {
        "custom_imports.imports": ["planted"],
        "custom_hooks": [dict(type="planted.Hook")],
        "runner_type": "planted.Runner",
        "work_dir": "planted",
        "load_from": "planted",
        "visualizer.vis_backends": [dict(type="planted")],
        "model.neck.init_cfg": dict(type="Pretrained", checkpoint="planted"),
        "model.backbone.pretrained": "planted",
        "model.backbone.attention": "triton",
        "model.rpn_head.loss_cls.class_weight": "planted.pkl",
        "test_dataloader.collate_fn": "planted.collate",
        "test_dataloader.dataset.proposal_file": "planted.pkl",
        "test_dataloader.dataset.metainfo": dict(classes="planted.txt"),
        "test_evaluator.outfile_prefix": "planted",
        "val_dataloader.dataset.type": "planted.Dataset",
    }
    stored = stored_config(stamped(changed(detector, planted)))
    assert "planted" not in repr(stored)
    assert stored["model"]["backbone"]["attention"] == "auto"
    assert "test_evaluator" in stored and "val_evaluator" not in stored


def test_config_text_is_parsed_not_run(detector, tmp_path):
    text = Config(detector, format_python_code=False).pretty_text
    assert stored_config({"meta": {"cfg": text}}) is None
    assert stored_config({"meta": {"cfg": text}}, text=True) == stored_config(stamped(detector))
    call = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for line in (call, f"x = dict(y={call})", "import os", "x = ("):
        with pytest.raises(UserError, match="stored config"):
            stored_config({"meta": {"cfg": f"{text}\n{line}"}}, text=True)
    assert not list(tmp_path.iterdir())


JUNK = st.recursive(
    st.none() | st.integers() | st.text(max_size=4) | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


@given(chance=st.randoms(use_true_random=False), junk=JUNK)
def test_a_damaged_config_gives_a_result_or_a_message(chance, junk, detector):
    checkpoint = stamped(detector)
    parent, key = checkpoint["meta"]["swin_mm"], "config"
    while isinstance(parent[key], dict) and parent[key] and chance.random() < 0.8:
        parent, key = parent[key], chance.choice(list(parent[key]))
    parent[key] = junk
    try:
        assert "model" in stored_config(checkpoint)
    except UserError as error:
        assert "stored config" in str(error)
