import csv
import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from swin_mm.data import images, read_dataset
from swin_mm.errors import UserError
from swin_mm.inference import Predictor, predict

SEGMENTOR, DETECTOR = "upernet_swin-t", "mask-rcnn_swin-t"


@pytest.fixture
def put(tmp_path, photo):
    """Writes images of different sizes under tmp_path, and returns their paths."""

    def write(*names):
        for seed, name in enumerate(names):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photo(seed, 60, 80 + seed)).save(tmp_path / name)
        return [tmp_path / name for name in names]

    return write


def listing(folder):
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()
    )


def test_a_detector_writes_pictures_and_coco_results(checkpoint, put, tmp_path):
    files = put("in/000012.jpg", "in/sub/7.PNG", "in/.hidden.png")
    assert predict(checkpoint(DETECTOR), [tmp_path / "in", files[0]], tmp_path / "out") == []
    assert listing(tmp_path / "out") == [
        "000012.overlay.jpg",
        "7.overlay.jpg",
        "counts.csv",
        "objects.csv",
        "predictions.json",
    ]
    first, second = Predictor(checkpoint(DETECTOR))(files[:2])
    expected = first.to_coco(image_id=12, file_name="000012.jpg") + second.to_coco(
        image_id=7, file_name="sub/7.PNG"
    )
    assert json.loads((tmp_path / "out/predictions.json").read_text()) == expected != []


def test_a_segmentor_writes_the_datasets_ids(checkpoint, put, tmp_path):
    (file,) = put("scan [1].v2.png")
    predict(checkpoint(SEGMENTOR), file, tmp_path / "out")
    assert listing(tmp_path / "out") == [
        "counts.csv",
        "masks/scan [1].v2.png",
        "scan [1].v2.overlay.jpg",
    ]
    labels = Predictor(checkpoint(SEGMENTOR))(file).labels
    assert np.array_equal(
        Image.open(tmp_path / "out/masks/scan [1].v2.png"), np.choose(labels, (3, 7, 200))
    )


def test_inputs_with_one_stem_keep_their_own_outputs(checkpoint, put, tmp_path):
    files = put("a/x.png", "a/x.jpg", "b/X.png", "a_x_png.png")
    predict(checkpoint(SEGMENTOR), files, tmp_path / "out")
    widths = {
        path.stem: images.probe_image(path).width for path in (tmp_path / "out/masks").iterdir()
    }
    assert widths == {"a_x_png": 80, "a_x_jpg": 81, "b_X_png": 82, "a_x_png_2": 83}
    predict(checkpoint(DETECTOR), files, tmp_path / "boxes")
    entries = json.loads((tmp_path / "boxes/predictions.json").read_text())
    widths = {entry["file_name"]: entry["segmentation"]["size"][1] for entry in entries}
    assert widths == {"a/x.png": 80, "x.jpg": 81, "b/X.png": 82, "a_x_png.png": 83}
    assert len({entry["image_id"] for entry in entries}) == 4


def test_bad_inputs_are_named_and_the_rest_are_done(checkpoint, put, tmp_path, capsys, monkeypatch):
    cut, _, _ = put("in/cut.jpg", "in/good.jpg", "in/huge.png")
    cut.write_bytes(cut.read_bytes()[:900])
    monkeypatch.setattr(images, "MAX_PIXELS", 60 * 81)
    inputs = [tmp_path / "gone.jpg", tmp_path / "*.tif", tmp_path / "in"]
    failures, printed = (
        predict(checkpoint(SEGMENTOR), inputs, tmp_path / "out"),
        capsys.readouterr().err,
    )
    for failure, name in zip(failures, ("gone.jpg", "*.tif", "cut.jpg", "huge.png"), strict=True):
        assert name in failure and failure in printed
    assert listing(tmp_path / "out") == ["counts.csv", "good.overlay.jpg", "masks/good.png"]


def test_no_image_at_all_is_refused_before_the_model_is_read(tmp_path):
    with pytest.raises(UserError, match="has no images"):
        predict("missing.pth", tmp_path, tmp_path / "out")


def test_predicting_twice_into_the_input_folder_changes_no_input(checkpoint, put, tmp_path):
    before = {file: file.read_bytes() for file in put("x.jpg", "y.png")}
    for _ in range(2):
        predict(checkpoint(SEGMENTOR), tmp_path, tmp_path)
    assert {file: file.read_bytes() for file in before} == before
    assert len(listing(tmp_path)) == 7
    with pytest.raises(UserError, match="it is an input"):
        (tmp_path / ".inputs.json").unlink()
        predict(checkpoint(SEGMENTOR), tmp_path / "masks/x.png", tmp_path)


def test_a_datasets_true_masks_are_not_overwritten(checkpoint, put, tmp_path):
    put("images/x.jpg", "masks/x.png")
    with pytest.raises(UserError, match="not an earlier prediction"):
        predict(checkpoint(SEGMENTOR), tmp_path / "images", tmp_path)
    assert listing(tmp_path) == ["images/x.jpg", "masks/x.png"]


def test_an_out_that_is_a_file_is_named(checkpoint, put):
    (file,) = put("x.jpg")
    with pytest.raises(UserError, match="Choose another --out"):
        predict(checkpoint(SEGMENTOR), file, file)


def test_what_lies_in_a_folder_that_cannot_be_entered_is_named(checkpoint, put, tmp_path, bar):
    put("in/a.png", "in/shut/b.png", "in/shut/deeper/c.png")
    bar(tmp_path / "in/shut")
    inputs = [tmp_path / "in", tmp_path / "in/shut/deeper/c.png"]
    failures = predict(checkpoint(SEGMENTOR), inputs, tmp_path / "out")
    assert listing(tmp_path / "out") == ["a.overlay.jpg", "counts.csv", "masks/a.png"]
    for name, failure in zip(("b.png", "deeper", "c.png"), failures, strict=True):
        assert name in failure and "Permission denied" in failure


def test_predict_prints_plain_lines(checkpoint, put, tmp_path):
    command = ["-m", "swin_mm", "predict", checkpoint(SEGMENTOR), *put("a.png"), "--out", tmp_path]
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert run.stdout.startswith(f"{checkpoint(SEGMENTOR)}: loaded ")
    assert all(line.startswith("predict:") for line in run.stderr.splitlines() if line)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def detected(out):
    return {entry["file_name"] for entry in json.loads((out / "predictions.json").read_text())}


@pytest.fixture
def retrained(checkpoint, tmp_path):
    def make(name):
        saved = torch.load(checkpoint(name), weights_only=True)
        saved["state_dict"]["backbone.norm0.bias"] += 0.1
        torch.save(saved, tmp_path / "other.pth")
        return tmp_path / "other.pth"

    return make


def test_every_picture_is_done_or_named(checkpoint, put, tmp_path):
    readable = put(*(f"in/{kind}.{kind}" for kind in ("jpg", "avif", "gif", "jp2", "ppm")))
    for name in ("phone.HEIC", "scan.dcm", "notes.txt"):
        (tmp_path / "in" / name).write_bytes(b"something")
    frames = [Image.open(path).convert("RGB").resize((9, 9)) for path in readable]
    frames[0].save(tmp_path / "in/film.webp", save_all=True, append_images=frames[1:])
    shutil.copy(put("preview.tif")[0], tmp_path / "in/raw.nef")
    failures = predict(checkpoint(DETECTOR), tmp_path / "in", tmp_path / "out")
    assert detected(tmp_path / "out") == {path.name for path in readable}
    for failure, name in zip(failures, ("film.webp", "phone", "raw.nef", "scan.dcm"), strict=True):
        assert name in failure


def test_a_glob_names_a_folder_that_it_may_not_list(checkpoint, put, tmp_path, monkeypatch):
    put("in/open/a.png", "in/shut/b.png")
    shut = str(tmp_path / "in/shut")

    def guarded(function):
        def call(path=".", *rest):
            if os.path.normpath(path) == shut:
                raise PermissionError(13, "Permission denied", shut)
            return function(path, *rest)

        return call

    monkeypatch.setattr(os, "scandir", guarded(os.scandir))
    monkeypatch.setattr(os, "access", lambda path, _: os.path.normpath(path) != shut)
    (failure,) = predict(checkpoint(SEGMENTOR), tmp_path / "in/*/*.png", tmp_path / "out")
    assert shut in failure


@pytest.mark.parametrize("name", [SEGMENTOR, DETECTOR])
def test_any_series_of_runs_into_one_folder_loses_nothing(checkpoint, put, tmp_path, name):
    """With the folder among the inputs, and some inputs broken for the moment."""
    files, choose = put(*(f"in/{letter}.png" for letter in "abcd")), random.Random(0)
    predict(checkpoint(name), files, tmp_path / "whole")
    out, done = tmp_path / "in/out", set()
    for _ in range(4):
        chosen, broken = choose.sample(files, 2), choose.choice(files)
        whole = broken.read_bytes()
        broken.write_bytes(b"")
        predict(checkpoint(name), [*chosen, *[out] * bool(done)], out)
        broken.write_bytes(whole)
        done |= {path.name for path in chosen if path != broken}
        assert {path.name[0] + ".png" for path in out.glob("*.jpg")} == done
        assert name == SEGMENTOR or detected(out) == done
    predict(checkpoint(name), tmp_path / "in", out)
    assert listing(out) == listing(tmp_path / "whole")
    for file in listing(out):
        assert (out / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


def test_results_outlive_unreadable_inputs_and_follow_moved_ones(checkpoint, put, tmp_path):
    (file,) = put("monday/1.png")
    predict(checkpoint(DETECTOR), file, tmp_path / "out")
    before = contents(tmp_path / "out")
    moved = shutil.copytree(file.parent, tmp_path / "archive")
    file.write_bytes(b"")
    assert predict(checkpoint(DETECTOR), file, tmp_path / "out")
    assert contents(tmp_path / "out") == before
    assert not predict(checkpoint(DETECTOR), moved, tmp_path / "out")
    assert (tmp_path / "out/predictions.json").read_bytes() == before[
        tmp_path / "out/predictions.json"
    ]


@pytest.mark.parametrize("name", [SEGMENTOR, DETECTOR])
def test_clashes_and_mixtures_are_refused_before_anything_is_written(
    checkpoint, retrained, put, tmp_path, name
):
    first, second, namesake = put("d1/1.png", "d1/2.png", "d2/1.jpg")
    out, other_task = tmp_path / "out", checkpoint(SEGMENTOR if name == DETECTOR else DETECTOR)
    predict(checkpoint(name), [first, second], out)
    before = contents(out)
    for model, inputs, message in [
        (checkpoint(name), [namesake], "another image called 1.png"),
        (retrained(name), [first], "another model.*: 2"),
        (other_task, [first, second], "another model"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(model, inputs, out)
        assert contents(out) == before
    predict(retrained(name), [first, second], out)
    assert contents(out).keys() == before.keys() and contents(out) != before


@pytest.mark.parametrize("text", ["not JSON", '{"a": 1}', '[{"image_id": 1, "score": 0.5}]', "[1]"])
def test_someone_elses_predictions_are_not_overwritten(checkpoint, put, tmp_path, text):
    (tmp_path / "predictions.json").write_text(text)
    with pytest.raises(UserError, match="swin_mm did not write it"):
        predict(checkpoint(DETECTOR), put("a.png"), tmp_path)
    assert (tmp_path / "predictions.json").read_text() == text


def test_a_folder_without_its_index_takes_a_rerun_and_nothing_else(checkpoint, put, tmp_path):
    files = put("a.png", "b.png", "c.png")
    predict(checkpoint(DETECTOR), files[:2], tmp_path / "out")
    (tmp_path / "out/.inputs.json").unlink()
    with pytest.raises(UserError, match="would be left"):
        predict(checkpoint(DETECTOR), files[1:], tmp_path / "out")
    predict(checkpoint(DETECTOR), files, tmp_path / "out")
    assert detected(tmp_path / "out") == {"a.png", "b.png", "c.png"}


def test_predictions_inside_a_dataset_are_not_its_labels(checkpoint, put, tmp_path):
    files = put(*(f"data/images/{n}.png" for n in range(4)))
    predict(checkpoint(SEGMENTOR), files, tmp_path / "data/results")
    with pytest.raises(UserError, match=r"4 images and no labels.*--annotations"):
        read_dataset(tmp_path / "data")
    assert read_dataset(tmp_path / "data", annotations="results/masks").format == "masks"
    (tmp_path / "data/masks").mkdir()
    for file in files[:3]:
        Image.open(file).convert("L").point(lambda v: v > 127).save(
            tmp_path / "data/masks" / file.name
        )
    splits = read_dataset(tmp_path / "data").splits.values()
    assert [s.mask_path.parent for own in splits for s in own] == [tmp_path / "data/masks"] * 3


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_tables_hold_the_objects_from_the_checkpoints_threshold(checkpoint, put, tmp_path):
    files, saved = put("=1+1.png", "b.png"), torch.load(checkpoint(DETECTOR), weights_only=True)
    saved["meta"]["min_score"] = threshold = float(
        Predictor(checkpoint(DETECTOR))(files[0]).scores[4]
    )
    torch.save(saved, tmp_path / "m.pth")
    for least in (None, 0.0, 1.0):
        predict(tmp_path / "m.pth", files, tmp_path / "out", min_score=least)
        entries = json.loads((tmp_path / "out/predictions.json").read_text())
        assert len(entries) == 24
        kept = [
            (
                e["file_name"].replace("=", "'="),
                e["category_name"],
                coco_mask.area(e["segmentation"]),
            )
            for e in entries
            if e["score"] >= (threshold if least is None else least)
        ]
        objects = table(tmp_path / "out/objects.csv")
        assert [(row["file_name"], row["class"], int(row["area"])) for row in objects] == kept
        counts = table(tmp_path / "out/counts.csv")
        assert len(counts) == 2 * 3
        for row in counts:
            areas = [area for *key, area in kept if key == [row["file_name"], row["class"]]]
            assert (int(row["count"]), int(row["area"])) == (len(areas), sum(areas))


def test_a_segmentors_table_holds_areas(checkpoint, put, tmp_path):
    predict(checkpoint(SEGMENTOR), put("a.png"), tmp_path / "out")
    ids = np.array(Image.open(tmp_path / "out/masks/a.png"))
    rows = [(row["count"], int(row["area"])) for row in table(tmp_path / "out/counts.csv")]
    assert rows == [("", (ids == value).sum()) for value in (3, 7, 200)]


def test_someone_elses_table_is_not_overwritten(checkpoint, put, tmp_path):
    (tmp_path / "counts.csv").write_text("mine\n")
    with pytest.raises(UserError, match=r"counts\.csv would be overwritten"):
        predict(checkpoint(SEGMENTOR), put("a.png"), tmp_path)
