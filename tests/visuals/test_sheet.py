import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from swin_mm.data import Instance, Sample, read_dataset
from swin_mm.visuals.overlay import class_colours
from swin_mm.visuals.sheet import choose_samples, save_sheet


@pytest.mark.parametrize(("task", "label"), [("instance", 0), ("semantic", 1)])
def test_labels_are_drawn_where_they_are(tmp_path, task, label):
    (root := tmp_path / "data").mkdir()
    Image.new("RGB", (960, 480)).save(root / "a.png")
    shape = dict(label="<b>", points=[[480, 240], [960, 240], [960, 480], [480, 480]])
    (root / "a.json").write_text(json.dumps(dict(imagePath="a.png", shapes=[shape])))
    sheet = np.asarray(Image.open(save_sheet(read_dataset(root, task), tmp_path / "out")))
    tint = class_colours(2)[label] / 2  # over black
    assert sheet[220, 380] == pytest.approx(tint, abs=6)
    assert sheet[100, 120] != pytest.approx(tint, abs=6)


def test_a_rare_class_is_shown():
    def sample(n):
        return Sample(Path(f"{n}"), 9, 9, [Instance(int(n == 37), (0, 0, 1, 1), None, 1)])

    chosen = choose_samples([sample(n) for n in range(100)], 4)
    assert len(chosen) == 4
    assert Path("37") in [sample.path for sample in chosen]
