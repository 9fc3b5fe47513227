"""Runs the examples of docs/predict.md and docs/export.md as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import swin_mm
from swin_mm.cli import main


@pytest.fixture
def run_page(checkpoint, photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, name in (("work", "mask-rcnn_swin-t"), ("scenes", "upernet_swin-t")):
        Path(folder).mkdir()
        shutil.copy(checkpoint(name), f"{folder}/best.pth")
    Path("photos").mkdir()
    for seed, name in enumerate(("street.jpg", "yard.png")):
        Image.fromarray(photo(seed, 70, 131)).save(f"photos/{name}")

    def run(name):
        page, variables = (Path(__file__).parents[2] / "docs" / name).read_text("utf-8"), {}
        for language, code in re.findall(r"```(\w+)\n(.*?)```", page, flags=re.S):
            if language == "python":
                exec(code, variables)
            for line in code.splitlines() if language == "sh" else ():
                main(shlex.split(line.removeprefix("swin-mm ")))
        return variables

    return run


def test_the_prediction_page(run_page):
    variables = run_page("predict.md")
    assert len(variables["sure"]) > 0 and variables["failures"] == []
    assert np.array_equal(Image.open("street.png"), variables["scene"].ids)
    entries = json.loads(Path("results/predictions.json").read_text())
    assert {entry["file_name"] for entry in entries} == {"street.jpg", "yard.png"}


def test_the_export_page(run_page, onnxruntime):
    variables, expected = (
        run_page("export.md"),
        swin_mm.Predictor("work/best.pth")("photos/street.jpg"),
    )
    expected = expected[expected.scores > 0.3]
    assert variables["labels"].tolist() == expected.labels.tolist() != []
    np.testing.assert_allclose(variables["boxes"], expected.boxes, atol=0.05)
