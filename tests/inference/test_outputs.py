import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from swin_mm.data import images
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
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
    )


def test_a_detector_writes_pictures_and_coco_results(checkpoint, put, tmp_path):
    files = put("in/000012.jpg", "in/sub/7.PNG", "in/.hidden.png")
    assert predict(checkpoint(DETECTOR), [tmp_path / "in", files[0]], tmp_path / "out") == []
    assert listing(tmp_path / "out") == ["000012.overlay.jpg", "7.overlay.jpg", "predictions.json"]
    first, second = Predictor(checkpoint(DETECTOR))(files[:2])
    expected = first.to_coco(image_id=12, file_name="000012.jpg") + second.to_coco(
        image_id=7, file_name="sub/7.PNG"
    )
    assert json.loads((tmp_path / "out/predictions.json").read_text()) == expected != []


def test_a_segmentor_writes_the_datasets_ids(checkpoint, put, tmp_path):
    (file,) = put("scan [1].v2.png")
    predict(checkpoint(SEGMENTOR), file, tmp_path / "out")
    assert listing(tmp_path / "out") == ["masks/scan [1].v2.png", "scan [1].v2.overlay.jpg"]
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
    predict(checkpoint(DETECTOR), files, tmp_path / "out")
    entries = json.loads((tmp_path / "out/predictions.json").read_text())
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
    assert listing(tmp_path / "out") == ["good.overlay.jpg", "masks/good.png"]


def test_no_image_at_all_is_refused_before_the_model_is_read(tmp_path):
    with pytest.raises(UserError, match="has no images"):
        predict("missing.pth", tmp_path, tmp_path / "out")


def test_predicting_twice_into_the_input_folder_changes_no_input(checkpoint, put, tmp_path):
    before = {file: file.read_bytes() for file in put("x.jpg", "y.png")}
    for _ in range(2):
        predict(checkpoint(SEGMENTOR), tmp_path, tmp_path)
    assert {file: file.read_bytes() for file in before} == before
    assert len(listing(tmp_path)) == 6
    with pytest.raises(UserError, match="it is an input"):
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
    assert listing(tmp_path / "out") == ["a.overlay.jpg", "masks/a.png"]
    for name, failure in zip(("b.png", "deeper", "c.png"), failures, strict=True):
        assert name in failure and "Permission denied" in failure


def test_predict_prints_plain_lines(checkpoint, put, tmp_path):
    command = ["-m", "swin_mm", "predict", checkpoint(SEGMENTOR), *put("a.png"), "--out", tmp_path]
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert run.stdout.startswith(f"{checkpoint(SEGMENTOR)}: loaded ")
    assert all(line.startswith("predict:") for line in run.stderr.splitlines() if line)
