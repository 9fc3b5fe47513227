import json
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from PIL import Image, ImageDraw

import swin_mm
from swin_mm.engine.launch import training_runner


@pytest.fixture
def edited(shapes, tmp_path):
    """A copy of the shapes, with `change` applied to each split's labels."""

    def make(change):
        folder = shutil.copytree(shapes, tmp_path / "data")
        for path in folder.glob("*/annotations.json"):
            labels = json.loads(path.read_text())
            change(labels)
            path.write_text(json.dumps(labels))
        return folder

    return make


def steps(config):
    return [step.type for step in config.train_dataloader.dataset.pipeline]


def test_caps_follow_a_crowded_image(edited):
    def crowd(labels):
        boxes = [[9 * (i % 20), 9 * (i // 20), 8, 8] for i in range(400)]
        labels["annotations"] = [
            dict(id=i, image_id=1, category_id=1, bbox=b) for i, b in enumerate(boxes)
        ]

    model = swin_mm.make_config("mask-rcnn_swin-t", edited(crowd)).model
    assert min(model.test_cfg.rcnn.max_per_img, model.test_cfg.rpn.max_per_img) >= 400
    assert 4 * model.rpn_head.anchor_generator.scales[0] <= 12  # the objects are 11 px at this size
    assert model.roi_head.mask_head is None  # the data has boxes only


@pytest.mark.parametrize(
    ("name", "mirrored"),
    [
        ("left_hand", False),
        ("turnRight", False),
        ("lefthand", False),
        ("turnright", False),
        ("cleft", True),
        ("copyright", True),
    ],
)
def test_classes_that_tell_left_from_right_are_not_mirrored(edited, name, mirrored):
    config = swin_mm.make_config(
        "upernet_swin-t", edited(lambda labels: labels["categories"][0].update(name=name))
    )
    assert ("RandomFlip" in steps(config)) == mirrored
    assert len(config.tta_pipeline[1].transforms[1]) == 1 + mirrored


@pytest.mark.parametrize("task", ["masks", "polygons"])
@pytest.mark.parametrize(
    ("second", "apart", "mirrored"),
    [("J", False, False), ("L", True, False), ("L", False, True), ("T", False, True)],
)
def test_classes_that_are_each_others_mirror_are_not_flipped(
    task, second, apart, mirrored, tmp_path, capsys
):
    """In their shapes, or in the sides on which they lie."""
    outlines = {
        "L": [(0, 0), (6, 0), (6, 16), (18, 16), (18, 22), (0, 22)],
        "J": [(18, 0), (12, 0), (12, 16), (0, 16), (0, 22), (18, 22)],
        "T": [(0, 0), (18, 0), (18, 6), (12, 6), (12, 22), (6, 22), (6, 6), (0, 6)],
    }
    random = np.random.default_rng(0)
    for n in range(20):
        mask, rows = Image.new("L", (64, 64)), []
        for label, side in enumerate([0, 1] if apart else random.permutation(2)):
            corner = random.integers(2, 12) + 32 * side, random.integers(2, 40)
            points = np.add(outlines[["L", second][label]], corner)
            ImageDraw.Draw(mask).polygon(points.ravel().tolist(), label + 1)
            rows.append(" ".join(map(str, [label, *(points / 64).ravel()])))
        Image.effect_noise((64, 64), 50).save(tmp_path / f"{n}.png")
        if task == "masks":
            mask.save(tmp_path / f"{n}_mask.png")
        else:
            (tmp_path / f"{n}.txt").write_text("\n".join(rows))
    name = "upernet_swin-t" if task == "masks" else "mask-rcnn_swin-t"
    assert ("RandomFlip" in steps(swin_mm.make_config(name, tmp_path))) == mirrored
    assert "RandomFlip" in steps(swin_mm.make_config(name, tmp_path, flip="horizontal"))


@pytest.mark.parametrize("name", ["upernet_swin-t", "mask-rcnn_swin-t"])
@pytest.mark.parametrize(("flip", "kinds"), [("none", 1), ("horizontal", 2), ("all", 4)])
def test_flip_gives_the_flips_that_it_names(name, flip, kinds, shapes):
    config = swin_mm.make_config(name, shapes, flip=flip)
    flips = [step for step in config.train_dataloader.dataset.pipeline if "Flip" in step.type]
    with DefaultScope.overwrite_default_scope(config.default_scope):
        pipeline = Compose(flips)
    np.random.seed(0)
    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    assert len({pipeline({"img": image})["img"].tobytes() for _ in range(60)}) == kinds


def test_the_recipe_counts_steps_over_all_processes(shapes, monkeypatch):
    alone = swin_mm.make_config("upernet_swin-t", shapes, epochs=240, batch_size=4)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    spread = swin_mm.make_config("upernet_swin-t", shapes, epochs=240)
    assert (spread.train_dataloader.batch_size, spread.effective_batch_size) == (2, 4)
    assert spread.param_scheduler[0].end == 240 * 2 // 12
    assert spread.optim_wrapper == alone.optim_wrapper


def test_options_have_the_last_word_and_a_published_schedule_stretches(shapes):
    config = swin_mm.make_config(
        "upernet_swin-t", shapes, cfg_options={"model.backbone.drop_path_rate": 0.45}
    )
    assert config.model.backbone.drop_path_rate == 0.45
    assert config.default_hooks.checkpoint.get("by_epoch", True)
    assert swin_mm.make_config("mask-rcnn_swin-t", epochs=12).param_scheduler[1].milestones == [
        9,
        11,
    ]


@pytest.mark.parametrize("name", ["mask-rcnn_swin-t", "upernet_swin-t"])
@pytest.mark.parametrize("ours", [True, False], ids=["fine-tuned", "published"])
def test_a_whole_model_keeps_all_but_its_class_layers(
    name, ours, tiny_config, shapes, edited, tmp_path
):
    quick = dict(
        epochs=1,
        size=64,
        cfg_options={"train_dataloader.num_workers": 0, "val_dataloader.num_workers": 0},
    )
    start = tmp_path / "start.pth"
    if ours:
        start = swin_mm.train(
            tiny_config(name), shapes, work_dir=tmp_path / "first", **quick
        ).checkpoint
    else:
        config = tiny_config(name)
        model = swin_mm.registry.MODELS.parent.build(
            dict(config.model, _scope_=config.default_scope)
        )
        torch.save(dict(state_dict=model.state_dict(), meta=dict(CLASSES=["a", "b", "c"])), start)
    quick["cfg_options"]["optim_wrapper.optimizer.lr"] = 0.0
    renamed = edited(lambda labels: labels["categories"][0].update(name="coin"))
    run = swin_mm.train(
        tiny_config(name), renamed, weights=start, work_dir=tmp_path / "second", **quick
    )

    before, after = (
        torch.load(path, weights_only=True)["state_dict"] for path in (start, run.checkpoint)
    )
    assert before.keys() == after.keys()
    changed = {
        key.split(".")[-2]
        for key in before
        if key.endswith("weight") and not before[key].equal(after[key])
    }
    assert changed == ({"conv_seg"} if "uper" in name else {"fc_cls", "fc_reg", "conv_logits"})


def test_a_resumed_run_keeps_its_anchors_when_the_recipe_would_choose_others(
    tiny_config, shapes, tmp_path
):
    options = {"train_dataloader.num_workers": 0, "val_dataloader.num_workers": 0, "report": False}
    model, flags = tiny_config("mask-rcnn_swin-t"), dict(work_dir=tmp_path, cfg_options=options)
    configs = [swin_mm.make_config(model, shapes, size=size) for size in (64, 256)]
    swin_mm.train(model, shapes, size=64, epochs=1, **flags)
    swin_mm.train(model, shapes, size=256, epochs=2, resume=True, **flags)
    configs.append(Config.fromfile(tmp_path / "config.py"))
    first, other, resumed = (config.model.rpn_head.anchor_generator.scales for config in configs)
    assert resumed == first != other


@pytest.mark.parametrize("name", ["cascade-mask-rcnn_swin-t", "upernet_shuffle-t"])
def test_fresh_hidden_layers_take_muons_steps_and_resume_exactly(
    name, tiny_config, shapes, results, tripwire, one_thread, tmp_path
):
    options = {"train_dataloader.num_workers": 0, "val_dataloader.num_workers": 0, "report": False}
    model = tiny_config(name)
    config = swin_mm.make_config(model, shapes, epochs=1, size=64, seed=0, cfg_options=options)
    runner = training_runner(config, work_dir=tmp_path / "whole")
    runner.train()
    state, weights = runner.optim_wrapper.optimizer.state, runner.network.named_parameters()
    by_muon = {name for name, weight in weights if "exp_avg_sq" not in state[weight]}
    assert by_muon == {
        name
        for name, weight in runner.network.named_parameters()
        if weight.dim() > 1 and not re.search("backbone|_cls|_reg|conv_logits|conv_seg", name)
    }

    runner = training_runner(config, work_dir=tmp_path / "parts")
    with pytest.raises(SystemExit):
        tripwire(runner, "before_train_iter", 1, lambda _: signal.raise_signal(signal.SIGTERM))
        runner.train()
    training_runner(config, work_dir=tmp_path / "parts", resume=True).train()
    results(tmp_path / "parts").assert_same_as(results(tmp_path / "whole"))
