"""Each task's recipe learns. A broken gradient, loss or label mapping leaves these near chance."""

import numpy as np
import pytest
from PIL import Image

import swin_mm


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """A red and a green square on noise in each image, as YOLO polygons."""
    root, random = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for split, count in (("train", 40), ("val", 6)):
        (root / split).mkdir()
        for n in range(count):
            pixels, rows = random.integers(0, 90, (64, 64, 3), np.uint8), []
            for label, half in enumerate(random.permutation(2)):
                side, y = random.integers(20, 28), random.integers(2, 34)
                x = 32 * half + random.integers(1, 4)
                pixels[y : y + side, x : x + side, label] = 255
                corners = np.array([x, y, x + side, y, x + side, y + side, x, y + side]) / 64
                rows.append(" ".join(map(str, [label, *corners])))
            Image.fromarray(pixels).save(root / split / f"{n}.png")
            (root / split / f"{n}.txt").write_text("\n".join(rows))
    return root


@pytest.mark.parametrize(
    ("name", "score", "least"),
    [
        ("upernet_swin-t", "mIoU", 60),
        ("mask-rcnn_swin-t", "coco/segm_mAP_50", 0.7),
        ("cascade-rcnn_shuffle-t", "coco/bbox_mAP_50", 0.7),
    ],
)
def test_training_learns(tiny_config, squares, tmp_path, name, score, least):
    config = tiny_config(name)
    config.model.backbone.depths = [1, 1, 1, 1]
    options = {"report": False, "val_loss": False, "train_cfg.val_interval": 99}
    options |= {"optim_wrapper.optimizer.lr": 3e-3}
    settings = dict(size=64, epochs=4, seed=0, cfg_options=options)
    assert swin_mm.train(config, squares, work_dir=tmp_path, **settings).metrics[score] > least
