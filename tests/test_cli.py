"""The commands, end to end, on tiny models."""

import io
import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine import Config
from PIL import Image

import swin_mm
from swin_mm import catalog
from swin_mm.cli import main

HEADS = ["mask-rcnn", "cascade-mask-rcnn", "upernet"]
QUICK = [
    "--size",
    "64",
    "--seed",
    "0",
    "--cfg-options",
    *(f"{part}_dataloader.num_workers=0" for part in ("train", "val", "test")),
]


def run(*words):
    main([str(word) for word in words])


def refusal(*words):
    with pytest.raises(SystemExit) as exit:
        run(*words)
    return exit.value.code


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    "name",
    [f"{head}_{b}-t" for head in HEADS for b in ("swin", "shuffle")]
    + [
        "cascade-rcnn_swin-t",
        "retinanet_swin-t",
        "mask2former_shuffle-t",
        "mask2former-semantic_swin-t",
    ],
)
def test_train_resume_test_and_predict(name, tiny_file, shapes, tmp_path):
    work, out = tmp_path / "run", tmp_path / "out"
    train = ["train", tiny_file(name), "--data", shapes, "--work-dir", work]
    run(*train, "--epochs", 1, *QUICK)
    run(*train, "--epochs", 2, "--resume", *QUICK)
    assert [entry["iter"] for entry in read(work / "history.json")["val"]] == [3, 6]
    assert torch.load(work / "last.pth", weights_only=True)["meta"]["epoch"] == 2
    assert "triangle" in (work / "report.html").read_text()

    run("test", work / "best.pth", "--work-dir", tmp_path / "test")
    scores = read(tmp_path / "test/metrics.json")
    assert scores == read(work / "metrics.json")
    is_semantic = "uper" in name or "semantic" in name
    has_masks = "mask" in name and not is_semantic
    assert ("coco/segm_mAP" in scores, "mIoU" in scores) == (has_masks, is_semantic)

    run("predict", work / "best.pth", shapes / "val", "--out", out)
    if is_semantic:
        labels = np.array(Image.open(out / "masks/val_001.png"))
        assert labels.shape == (192, 192)
        assert labels.max() <= 3
    else:
        found = read(out / "predictions.json")
        assert {entry["file_name"] for entry in found} == {"val_001.png", "val_002.png"}
        names = {1: "disc", 2: "triangle", 3: "star"}
        assert all(names[entry["category_id"]] == entry["category_name"] for entry in found)


@pytest.mark.parametrize("name", ["mask-rcnn_shuffle-t", "upernet_swin-t"])
def test_the_stock_apis_run_our_configs_and_agree_with_our_predictor(
    name, tiny_file, shapes, tmp_path
):
    data = shutil.copytree(shapes, tmp_path / "data")
    run("train", tiny_file(name), "--data", data, "--work-dir", tmp_path, "--epochs", 1, *QUICK)
    shutil.rmtree(data)  # as on the machine that only predicts
    config, checkpoint, image = (
        str(p) for p in (tmp_path / "config.py", tmp_path / "best.pth", shapes / "val/val_001.png")
    )
    ours = swin_mm.Predictor(checkpoint)(image)
    if "upernet" in name:
        from mmseg.apis import MMSegInferencer, inference_model, init_model, show_result_pyplot

        stock = inference_model(model := init_model(config, checkpoint, device="cpu"), image)
        np.testing.assert_array_equal(stock.pred_sem_seg.data[0], ours.labels)
        assert show_result_pyplot(model, image, stock, show=False).shape == (192, 192, 3)
        inferencer = MMSegInferencer(config, checkpoint, device="cpu")
        found = inferencer(image, out_dir=str(tmp_path / "out"))["predictions"]
        np.testing.assert_array_equal(found, ours.labels)
    else:
        from mmdet.apis import DetInferencer, inference_detector, init_detector

        stock = inference_detector(init_detector(config, checkpoint, device="cpu"), image)
        assert len(ours.boxes)
        np.testing.assert_allclose(stock.pred_instances.bboxes, ours.boxes, atol=1e-3)
        for arguments in ((config, checkpoint), (None, checkpoint)):
            inferencer = DetInferencer(*arguments, device="cpu")
            (found,) = inferencer(image, out_dir=str(tmp_path / "out"))["predictions"]
            np.testing.assert_allclose(found["bboxes"], ours.boxes, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "folder", "classes"),
    [("mask-rcnn_swin-t", "coco", 80), ("upernet_swin-t", "ade20k", 150)],
)
def test_real_benchmarks_give_their_classes(name, folder, classes, shared, tmp_path):
    run("config", name, "--data", shared / "data" / folder, "--out", tmp_path / "flat.py")
    config = Config.fromfile(tmp_path / "flat.py")
    assert len(config.train_dataloader.dataset.classes) == classes
    assert (
        config.model.get("decode_head") or config.model.roi_head.bbox_head
    ).num_classes == classes


def test_a_written_config_can_be_inherited_and_trained(tiny_file, shapes, tmp_path):
    run(
        "config",
        tiny_file("upernet_swin-t"),
        "--data",
        shapes,
        "--out",
        tmp_path / "base.py",
        *QUICK,
    )
    (tmp_path / "mine.py").write_text(
        "_base_ = 'base.py'\nmodel = dict(backbone=dict(shift=False))"
    )
    run("train", tmp_path / "mine.py", "--epochs", 1, "--work-dir", tmp_path / "run")
    assert Config.fromfile(tmp_path / "run/config.py").model.backbone.shift is False
    run("test", tmp_path / "run/best.pth", "--tta", "--split", "test")
    assert 0 < read(tmp_path / "run/test/metrics.json")["aAcc"] <= 100
    assert "exists already" in refusal("config", "upernet_swin-t", "--out", tmp_path / "mine.py")


def test_a_folder_with_no_training_split_can_be_scored(tiny_file, shapes, tmp_path):
    model = tiny_file("upernet_swin-t")
    run("train", model, "--data", shapes, "--work-dir", tmp_path, "--epochs", 1, *QUICK)
    shutil.copytree(shapes / "val", tmp_path / "new/val")
    run("test", tmp_path / "best.pth", "--data", tmp_path / "new")
    assert read(tmp_path / "test/metrics.json") == read(tmp_path / "metrics.json")


def test_scoring_warns_of_an_image_that_was_trained_on(tiny_file, shapes, tmp_path, monkeypatch):
    model, warned = tiny_file("upernet_swin-t"), []
    run("train", model, "--data", shapes, "--work-dir", tmp_path, "--epochs", 1, *QUICK)
    leaky = shutil.copytree(shapes, tmp_path / "leaky")
    shutil.copy(leaky / "train/train_001.png", leaky / "val/val_001.png")
    monkeypatch.setattr("swin_mm.finetune.config.warn", warned.append)
    run("test", tmp_path / "best.pth", "--data", leaky)
    assert any("The same image in train and val" in text for text in warned)
    assert "does not exist" in refusal("test", tmp_path / "best.pth", "--data", tmp_path / "gone")


def test_demo(tiny_file, tmp_path, monkeypatch):
    monkeypatch.setattr("swin_mm.api.DEMO_IMAGES", {"train": 4, "val": 1, "test": 2})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work_dirs/demo").mkdir(parents=True)
    run("demo", tiny_file("mask-rcnn_swin-t"), "--epochs", 1)
    found = read(tmp_path / "work_dirs/demo2/predictions/predictions.json")
    assert {entry["file_name"] for entry in found} == {"test_001.png", "test_002.png"}


def test_list_credits_what_it_shows(capsys):
    run("list")
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()[1:]}
    assert lines.keys() == catalog.MODELS.keys()
    assert "box AP 46.0, mask AP 41.6 (Swin authors)" in lines["mask-rcnn_swin-t"]


def test_check_exits_non_zero_only_where_training_cannot_start(shapes, tmp_path, capsys):
    run("check", shapes, "--json")
    assert json.loads(capsys.readouterr().out)["classes"] == ["disc", "triangle", "star"]
    shutil.copy(shapes / "val/val_001.png", tmp_path)
    assert refusal("check", tmp_path, "--json") == 1
    assert json.loads(capsys.readouterr().out)["problems"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train best.pth", "best.pth does not exist"),
        ("train mask-rcnn_swin-t", "data/coco.*--data"),
        ("train mask-rcnn_swin-t --data nowhere", "nowhere"),
        ("train mask-rcnn_swin-t --size 300", "need --data"),
        ("train mask-rcnn_swin-t --data {data} --epochs 0", "--epochs must be at least 1"),
        ("train mask-rcnn_swin-t --data {data} --weights gone.pth", "gone.pth"),
        ("train cascade-rcnn_swin-t --data {data} --weights published", "no published weights"),
        ("test gone.pth", "gone.pth"),
        (
            "train upernet_swin-t --data {data} --format coco --format yolo",
            "--format is given twice",
        ),
        (
            "train upernet_swin-t --cfg-options model.backbone.ape=False",
            "use_abs_pos_embed for ape",
        ),
    ],
)
def test_a_mistake_gets_one_message(words, cause, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{cause}"):
        run(*words.format(data=shapes).split())


@pytest.mark.parametrize(
    "words",
    ["train shut/my.py", "test shut/best.pth", "test shut/m.onnx", "check shut/data", "check ."],
)
def test_a_path_that_cannot_be_reached_is_not_called_absent(words, bar, tmp_path, monkeypatch):
    (tmp_path / "shut/data").mkdir(parents=True)
    bar(tmp_path / "shut")
    verb, path = words.split()
    monkeypatch.setattr(sys, "stdout", printed := io.StringIO())
    assert "Permission denied" in f"{refusal(verb, tmp_path / path)}{printed.getvalue()}"


@pytest.mark.parametrize(
    ("version", "remedy"), [(14, ". pip install"), (15, "no build .* On 3.14")]
)
@pytest.mark.parametrize("words", ["export a.pth --out m.onnx", "predict m.onnx . --out out"])
def test_onnx_without_its_runtime_names_the_remedy(words, version, remedy, shapes, tmp_path):
    shutil.copy(shapes / "val/val_001.png", tmp_path)
    (tmp_path / "m.onnx").touch()
    with (
        chdir(tmp_path),
        mock.patch("swin_mm.inference.onnx.file.import_module", side_effect=ImportError),
        mock.patch("swin_mm.inference.onnx.file.sys", version_info=(3, version)),
    ):
        assert re.search(remedy, refusal(*words.split()))


def test_a_script_with_no_main_guard_trains_quietly_and_keeps_its_start_method(
    tiny_file, shapes, tmp_path
):
    (tmp_path / "script.py").write_text(f"""
import multiprocessing, sys, swin_mm.cli
multiprocessing.set_start_method("forkserver")
sys.argv[1:] = ["train", {tiny_file("upernet_swin-t")!r}, "--data", {str(shapes)!r}]
sys.argv += "--epochs 1 --size 64 --cfg-options train_dataloader.num_workers=1".split()
swin_mm.cli.main()
assert multiprocessing.get_start_method() == "forkserver"
""")
    run = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert all("step" in line for line in run.stderr.splitlines() if line.strip())  # the bar
    assert "mmengine -" not in run.stdout
