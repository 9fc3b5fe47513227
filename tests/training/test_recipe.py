import json
import re
import shutil
import signal

import pytest
import torch

import swin_mm
from swin_mm.training.launch import training_runner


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
    [("left_hand", False), ("turnRight", False), ("cleft", True), ("copyright", True)],
)
def test_classes_that_tell_left_from_right_are_not_mirrored(edited, name, mirrored):
    config = swin_mm.make_config(
        "upernet_swin-t", edited(lambda labels: labels["categories"][0].update(name=name))
    )
    assert ("RandomFlip" in steps(config)) == mirrored
    assert len(config.tta_pipeline[1].transforms[1]) == 1 + mirrored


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
