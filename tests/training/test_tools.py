import pickle

import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image

from swin_mm.engine import base_runner

DETECTOR = "mask-rcnn_shuffle-t"


@pytest.mark.parametrize(
    ("script", "name"),
    [("train.py", "upernet_swin-t"), ("mmseg", "upernet_swin-t"), ("mmdet", DETECTOR)],
)
def test_amp_on_a_cpu_without_bfloat16_changes_nothing(
    script, name, run_tool, finished_run, results, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(base_runner, "amp_dtype", lambda *_: None)
    run_tool(script, finished_run(name).folder / "config.py", "--work-dir", tmp_path, "--amp")
    results(tmp_path).assert_same_as(finished_run(name))
    assert "--amp is off" in capsys.readouterr().out


def test_mmsegs_resume_is_not_misled_by_load_from(run_tool, finished_run, results, tmp_path):
    folder = finished_run().folder
    command = ["mmseg", folder / "config.py", "--work-dir", tmp_path]
    options = ["--cfg-options", f"load_from={folder / 'last.pth'}"]
    run_tool(*command, *options, "train_cfg.max_iters=1")
    run_tool(*command, "--resume", *options, "train_cfg.max_iters=2")
    assert [entry["iter"] for entry in results(tmp_path).json("history")["val"]] == [1, 2]


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [
        ("train.py", ["--resume"], "nothing to resume"),
        ("train.py", ["--auto-scale-lr"], "base_batch_size"),
        ("test.py", ["absent.pth", "--tta"], "for semantic segmentation only"),
        ("test.py", ["absent.pth", "--out", "a.json"], ".pkl"),
        ("test.py", ["absent.pth"], "absent.pth"),
    ],
)
def test_a_mistake_is_one_message(script, arguments, message, run_tool, finished_run, tmp_path):
    config = finished_run(DETECTOR).folder / "config.py"
    with pytest.raises(SystemExit) as stop:
        run_tool(script, config, *arguments, "--work-dir", tmp_path)
    assert stop.value.code.startswith("error: ")
    assert message in stop.value.code


def test_detections_are_scored_saved_and_drawn(run_tool, finished_run, results, tmp_path):
    run = finished_run(DETECTOR)
    flags = ["--work-dir", tmp_path, "--out", tmp_path / "a.pkl", "--show-dir", tmp_path / "shown"]
    run_tool("test.py", run.folder / "config.py", run.folder / "best.pth", *flags)
    assert results(tmp_path).json("metrics") == run.json("metrics")
    saved = pickle.loads((tmp_path / "a.pkl").read_bytes())
    assert [entry["img_id"] for entry in saved] == [1, 2, 3, 4, 5]
    assert len(list(tmp_path.glob("shown/*.png"))) == 5


def test_tta_averages_the_probabilities_of_each_scale_and_flip(
    run_tool, finished_run, boxes_data, tmp_path
):
    from mmcv.transforms import Compose
    from mmengine.registry import MODELS

    folder = finished_run().folder
    flags = ["--work-dir", tmp_path, "--out", tmp_path / "maps", "--show-dir", tmp_path / "shown"]
    run_tool("test.py", folder / "config.py", folder / "last.pth", "--tta", *flags)
    assert len(list(tmp_path.glob("shown/**/*.png"))) == 5

    config = Config.fromfile(folder / "config.py")
    model = MODELS.build(config.model).eval()
    model.load_state_dict(finished_run().checkpoint()["state_dict"])
    paths = dict(img_path=boxes_data / "images/1.png", seg_map_path=boxes_data / "masks/1.png")
    views = Compose(config.tta_pipeline)(dict(paths, reduce_zero_label=False, seg_fields=[]))
    assert len(views["inputs"]) == 4
    total = 0
    for image, sample in zip(views["inputs"], views["data_samples"], strict=True):
        with torch.no_grad():
            (result,) = model.test_step(dict(inputs=[image], data_samples=[sample]))
        total += result.seg_logits.data.softmax(0)
    np.testing.assert_array_equal(Image.open(tmp_path / "maps/1.png"), total.argmax(0))
