import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from swin_mm.errors import UserError
from swin_mm.inference import Predictor, export
from swin_mm.openmmlab.config import load_config
from swin_mm.registry import MODELS

onnx = pytest.importorskip("onnx", reason="ONNX Runtime has no Python 3.15 build yet")
pytestmark = pytest.mark.usefixtures("onnxruntime")

SEGMENTOR, DETECTOR = "upernet_swin-t", "mask-rcnn_swin-t"
QUICK = [SEGMENTOR, DETECTOR, "cascade-mask-rcnn_shuffle-t", "mask2former_swin-t"]
SLOW = [
    "retinanet_swin-t",
    "mask2former-semantic_swin-t",
    "mask2former_shuffle-t",
    "upernet_shuffle-t",
    "mask-rcnn_shuffle-t",
    "cascade-mask-rcnn_swin-t",
    "cascade-rcnn_swin-t",
    "cascade-rcnn_shuffle-t",
]


def assert_alike(found, expected):
    if found.labels.ndim == 2:
        assert (found.labels != expected.labels).mean() < 1e-3
        return
    assert found.names == expected.names != []
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.05)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    if expected.masks is not None:
        assert (np.array(found.masks) != np.array(expected.masks)).mean() < 1e-4


@pytest.mark.parametrize(
    "name", QUICK + [pytest.param(name, marks=pytest.mark.slow) for name in SLOW]
)
def test_an_exported_file_predicts_like_its_checkpoint_at_any_size(
    name, checkpoint, exported, photo
):
    in_torch, in_onnx = Predictor(checkpoint(name), device="cpu"), Predictor(exported(name))
    assert (in_onnx.classes, in_onnx.class_ids) == (("cat", "dog", "Vögel"), (3, 7, 200))
    for image in (photo(1, 64, 128), photo(2, 333, 50)):
        assert_alike(in_onnx(image), in_torch(image))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask-rcnn_swin-t", "upernet_shuffle-t"])
def test_a_full_size_model_passes_its_check(name, save_checkpoint, photo, tmp_path):
    config = load_config(name, {"model.backbone.init_cfg": None})
    if "rcnn" in name:
        config.model.test_cfg.rcnn.update(score_thr=0.0, max_per_img=10)
    meta = {"classes": [str(i) for i in range(150 if "upernet" in name else 80)]}
    file = save_checkpoint(config, tmp_path / "m.pth", meta)
    in_onnx, in_torch = Predictor(export(file, tmp_path / "m.onnx")), Predictor(file)
    assert (in_onnx(photo(0)).labels == in_torch(photo(0)).labels).mean() > 0.9


def test_the_metadata_tells_other_programs_how_to_use_the_file(exported):
    graph = onnx.load(exported(DETECTOR))
    onnx.checker.check_model(graph)
    shapes = {
        value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*graph.graph.input, *graph.graph.output)
    }
    assert shapes == {
        "image": [1, 3, "height", "width"],
        "image_size": [2],
        "scale": [2],
        "min_score": [],
        "boxes": ["instances", 4],
        "scores": ["instances"],
        "labels": ["instances"],
        "masks": ["instances", 28, 28],
    }
    meta = {
        entry.key: json.loads(entry.value)
        for entry in graph.metadata_props
        if entry.key != "swin_mm"
    }
    assert (meta["task"], meta["classes"], meta["class_ids"]) == (
        "instance",
        ["cat", "dog", "Vögel"],
        [3, 7, 200],
    )
    assert meta["preprocessing"] == {
        "steps": [{"type": "Resize", "scale": [160, 96], "keep_ratio": True}],
        "channels": "RGB",
        "mean": [123.675, 116.28, 103.53],
        "std": [58.395, 57.12, 57.375],
        "pad_to_multiple": 32,
        "pad_to_size": [0, 0],
        "pad_value": 0,
    }
    assert [path.name for path in exported(DETECTOR).parent.iterdir()] == ["model.onnx"]
    assert b"backbones/swin.py" not in exported(DETECTOR).read_bytes()


def test_a_stock_config_is_exported_right(checkpoint, small_config, as_stock, photo, tmp_path):
    file = export(
        checkpoint(SEGMENTOR), tmp_path / "m.onnx", model=as_stock(small_config(SEGMENTOR))
    )
    assert_alike(
        Predictor(file)(photo(0, 64, 128)), Predictor(checkpoint(SEGMENTOR))(photo(0, 64, 128))
    )


@pytest.mark.parametrize("name", [SEGMENTOR, DETECTOR])
def test_a_model_that_tracing_freezes_is_refused_and_the_old_file_stays(
    name, checkpoint, exported, tmp_path, monkeypatch
):
    old = exported(name).read_bytes()
    backbone = MODELS.get("swin_mm.SwinTransformer")

    def forward(self, image):  # the graph holds one side of a branch
        levels = (
            F.avg_pool2d(image[:, :1], 4 << i, ceil_mode=True).repeat(1, 16 << i, 1, 1)
            for i in range(4)
        )
        return tuple(level * (1 if image.shape[3] > 100 else -1) for level in levels)

    monkeypatch.setattr(backbone, "forward", forward)
    (tmp_path / "m.onnx").write_bytes(old)
    with pytest.raises(UserError, match="wrong at 61×37"):
        export(checkpoint(name), tmp_path / "m.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_mistakes_are_named(checkpoint, exported, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(exported(SEGMENTOR).read_bytes()[:5000])
    for call, cause in (
        (lambda: export(checkpoint(SEGMENTOR), checkpoint(SEGMENTOR)), "ends in .onnx"),
        (lambda: export(exported(SEGMENTOR), tmp_path / "m.onnx"), "already"),
        (lambda: Predictor(tmp_path / "cut.onnx"), "damaged"),
        (lambda: Predictor(tmp_path / "gone.onnx"), "does not exist"),
        (lambda: Predictor(exported(SEGMENTOR), SEGMENTOR), "Leave out --model"),
        (lambda: Predictor(exported(SEGMENTOR), device="mps"), "cannot use 'mps'"),
    ):
        with pytest.raises(UserError, match=cause):
            call()


def test_a_files_config_cannot_name_anything_unregistered(exported, tmp_path):
    graph = onnx.load(exported(SEGMENTOR))
    for entry in graph.metadata_props:
        entry.value = entry.value.replace("'Resize'", "'os.getcwd'")
    onnx.save(graph, tmp_path / "m.onnx")
    with pytest.raises(UserError, match="not a registered class"):
        Predictor(tmp_path / "m.onnx")


def test_proposals_of_tiny_scores_keep_their_order(checkpoint, photo, tmp_path):
    """A trained RPN gives the background such scores, and random weights never do."""
    contents = torch.load(checkpoint("mask-rcnn_swin-t"), weights_only=True)
    contents["state_dict"]["rpn_head.rpn_cls.bias"] -= 30
    torch.save(contents, path := tmp_path / "sure.pth")
    in_onnx = Predictor(export(path, tmp_path / "sure.onnx"))
    assert_alike(in_onnx(photo(1, 64, 128)), Predictor(path, device="cpu")(photo(1, 64, 128)))
