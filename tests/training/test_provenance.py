"""A score belongs to its data, and a run does what it was asked, through the Python verbs."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from mmengine import Config
from PIL import Image

import swin_mm
from swin_mm.cli import main
from swin_mm.data.reading import record_by_name
from swin_mm.errors import UserError

MODEL = "upernet_swin-t"
OPTIONS = {f"{split}_dataloader.num_workers": 0 for split in ("train", "val", "test")}
QUICK = dict(size=64, seed=0, cfg_options=OPTIONS | {"report": False})


def write_data(root, seeds, names=None):
    for seed, name in zip(seeds, names or seeds, strict=True):
        pixels = (
            np.random.default_rng(seed)
            .integers(0, 256, (8, 8, 3), np.uint8)
            .repeat(6, 0)
            .repeat(6, 1)
        )
        for folder, image in (
            ("images", pixels),
            ("masks", (pixels[..., 0] > 127).astype(np.uint8)),
        ):
            (root / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / folder / f"{name}.png")
    (root / "labelmap.txt").write_text("crop:0,200,0\nweed:200,0,0")
    return root


def read(path):
    return json.loads(path.read_text())


score = partial(swin_mm.test, cfg_options={"report": False})


@pytest.fixture
def trained(tiny_config, tmp_path, one_thread):
    data = write_data(tmp_path / "data", range(10))
    run = swin_mm.train(tiny_config(MODEL), data, work_dir=tmp_path / "run", epochs=1, **QUICK)
    return run, data


def test_renamed_files_keep_the_runs_split(trained, tiny_config, results, tmp_path, capsys):
    run, data = trained
    before = read(run.work_dir / "scored.json")
    assert (before["images"], before["trained_on"], before["data"]) == (2, 0, str(data))
    shutil.rmtree(data)
    write_data(data, range(10), [f"x{seed * 7 % 10}" for seed in range(10)])
    assert score(run.checkpoint) == run.metrics
    assert read(run.work_dir / "test/scored.json")["digest"] == before["digest"]
    for flags in ({}, {"epochs": 2}):
        swin_mm.train(tiny_config(MODEL), work_dir=run.work_dir, resume=True, **flags)
        assert read(run.work_dir / "scored.json") == before
    assert results(run.work_dir).checkpoint()["meta"]["iter"] == 8
    assert "Scored again" not in capsys.readouterr().out


def test_corrected_labels_score_the_best_checkpoint_again(trained, results, capsys):
    run, data = trained
    for path in data.glob("masks/*.png"):
        Image.open(path).point(lambda value: 1 - value).save(path)
    resumed = swin_mm.train(MODEL, work_dir=run.work_dir, resume=True)
    assert "have changed since" in capsys.readouterr().out
    assert resumed.metrics == read(run.work_dir / "metrics.json") == score(run.checkpoint)
    assert resumed.metrics["aAcc"] == pytest.approx(100 - run.metrics["aAcc"], abs=0.02)
    assert results(run.work_dir).checkpoint("best")["meta"]["scores"] == resumed.metrics


def test_each_score_has_its_own_folder_and_says_what_it_is_of(trained, tmp_path):
    run, data = trained
    other = write_data(tmp_path / "other", range(50, 60))
    for _ in range(2):
        scores = [score(run.checkpoint, **k) for k in ({}, {"split": "all"}, {"data": other})]
    folders = sorted(run.work_dir.glob("test*"))
    assert [read(folder / "metrics.json") for folder in folders] == scores
    scored = [read(folder / "scored.json") for folder in folders]
    assert [(s["data"], s["split"], s["images"], s["trained_on"]) for s in scored] == [
        (str(data), "val", 2, 0),
        (str(data), "all", 10, 8),
        (str(other), "all", 10, 0),
    ]
    assert {s["checkpoint"] for s in scored} == {str(run.checkpoint)}


def test_a_checkpoint_without_a_record_keeps_the_split_by_name(trained, results, tmp_path):
    run, data = trained
    for name in ("best", "last"):
        saved = results(run.work_dir).checkpoint(name)
        saved["meta"] = {k: v for k, v in saved["meta"].items() if k not in ("splits", "scored")}
        torch.save(saved, run.work_dir / f"{name}.pth")
    for path in data.glob("images/*.png"):  # all are copies now, so a new split would be by runs
        image = Image.open(data / "images/0.png")
        image.putpixel((0, 0), (int(path.stem), 0, 0))
        image.save(path)
    record = record_by_name(data, "semantic")
    swin_mm.train(MODEL, work_dir=run.work_dir, resume=True)
    assert results(run.work_dir).checkpoint("best")["meta"]["splits"] == record.to_text()


def test_the_report_has_the_datas_colours_and_spares_a_strangers(trained, tmp_path):
    run, _ = trained
    swin_mm.test(run.checkpoint, work_dir=tmp_path / "ours")
    page = (tmp_path / "ours/report.html").read_text()
    assert '#00c800"></span>crop' in page and '#c80000"></span>weed' in page
    assert "best.pth on 2 images of data (val)" in page
    for name in ("report.html", "metrics.json"):
        (folder := tmp_path / name[:6]).mkdir()
        (folder / name).write_text("mine")
        for _ in range(2):
            with pytest.raises(UserError, match=f"{name} would be overwritten"):
                swin_mm.test(run.checkpoint, work_dir=folder)
        assert (folder / name).read_text() == "mine"


@pytest.mark.parametrize("with_data", [False, True])
def test_resuming_follows_an_edited_config(with_data, run_config, results, tmp_path):
    def write(config):
        path.write_text("".join(f"{k} = {v!r}\n" for k, v in config.to_dict().items()))

    (work := tmp_path / "run").mkdir()
    path, config = work / "config.py", run_config(options={"train_cfg.max_iters": 2})
    write(config)
    flags = (
        dict(data=write_data(tmp_path / "data", range(5)), epochs=1, **QUICK) if with_data else {}
    )
    swin_mm.train(path, work_dir=work, **flags)
    swin_mm.train(path, work_dir=work, resume=True)
    config.train_cfg.max_iters, config.model.decode_head.dropout_ratio = 4, 0.25
    write(config)
    swin_mm.train(path, work_dir=work, resume=True)
    assert results(work).checkpoint()["meta"]["iter"] == (2 if with_data else 4)  # flags still hold
    assert Config.fromfile(work / "config_as_run.py").model.decode_head.dropout_ratio == 0.25


def test_a_class_that_looks_like_a_config_variable_stays_text(tiny_file, tmp_path, recwarn):
    data, names = write_data(tmp_path / "data", range(5)), ["{{ fileDirname }}", "{{{{$HOME:x}}"]
    (data / "labelmap.txt").write_text("\n".join(names))
    main(["config", tiny_file(MODEL), "--data", str(data), "--out", str(tmp_path / "flat.py")])
    swin_mm.train(tiny_file(MODEL), data, work_dir=tmp_path / "run", epochs=1, **QUICK)
    for path in ("flat.py", "run/config.py"):
        assert Config.fromfile(tmp_path / path).val_dataloader.dataset.classes == names
    assert not [w for w in recwarn if "binary segmentation" in str(w.message)]


@pytest.mark.parametrize("name", [MODEL, "mask-rcnn_swin-t"])
def test_a_thin_image_trains(name, tiny_config, results, tmp_path):
    for n, size in enumerate([(1200, 2), (2, 1200), (64, 64), (60, 64)] * 2):
        split = "train" if n < 4 else "val"
        (tmp_path / split).mkdir(exist_ok=True)
        Image.effect_noise(size, 50).save(tmp_path / f"{split}/{n}.png")
        (tmp_path / f"{split}/{n}.txt").write_text("0 0 0 .8 0 .8 1 0 1")
    run = swin_mm.train(tiny_config(name), tmp_path, work_dir=tmp_path / "run", epochs=1, **QUICK)
    assert results(run.work_dir).checkpoint()["meta"]["iter"] == 2
