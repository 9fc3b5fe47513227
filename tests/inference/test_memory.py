"""Peak memory of the command on 32-megapixel photos, with the published models' shapes."""

import subprocess
import sys

import pytest
from PIL import Image

from swin_mm.data import images
from swin_mm.openmmlab.config import load_config

# getrusage would report the parent's peak, which a child inherits.
PROGRAM = """
import re, sys
from swin_mm.cli import main
main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "count"), [("mask-rcnn_swin-t", 80), ("upernet_swin-t", 150)])
def test_a_folder_of_huge_photos_stays_under_the_limit(
    name, count, save_checkpoint, photo, tmp_path
):
    config = load_config(name, {"model.backbone.init_cfg": None})
    if count == 80:
        config.model.test_cfg.rcnn.score_thr = 0.01  # so that it finds 100 objects
    meta = {"classes": [str(i) for i in range(count)], "class_ids": list(range(count))}
    checkpoint = save_checkpoint(config, tmp_path / "model.pth", meta)
    for seed in range(2):
        Image.fromarray(photo(seed)).resize((8000, 4000)).save(tmp_path / f"{seed}.jpg")
    arguments = [
        "predict",
        checkpoint,
        tmp_path,
        "--out",
        tmp_path / "out",
        "--min-score",
        "0",
        "--device",
        "cpu",
    ]
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, *arguments], text=True)
    gibibytes = int(output.split()[-1]) / 2**20
    print(f"{name}: {gibibytes:.2f} GiB")
    assert images.probe_image(tmp_path / "out/1.overlay.jpg").width == 8000
    assert gibibytes < 2.5
