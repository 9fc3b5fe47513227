"""Our format. Each file in data/ is a run's best.pth, and is never to be written again.

They are tiny UPerNets. The first tells dark squares from light ones; the second, in tiles, tells
cold from warm by the last of five 16-bit bands.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config

from swin_mm import Predictor, UserError
from swin_mm.weights import dataset_meta, read_checkpoint, stamp

FORMAT_1 = Path(__file__).parent / "data/format-1.pth"


@pytest.mark.parametrize("squares", [[[0, 1], [0, 1]], [[1, 1], [0, 0]]])
def test_format_1_still_predicts(squares):
    truth = np.kron(squares, np.ones((32, 32), int))
    result = Predictor(FORMAT_1)(np.dstack([np.where(truth, 220, 30).astype(np.uint8)] * 3))
    assert result.classes == ("dark", "light")
    assert (result.labels == truth).mean() > 0.9


def test_format_1_scales_each_image_by_its_own_values_but_for_a_hot_pixel():
    truth, predictor = np.kron([[0, 1], [1, 1]], np.ones((32, 32), int)), Predictor(FORMAT_1)
    expected = predictor(np.where(truth, 220, 30).astype(np.uint8)).labels
    frame = np.where(truth, 220 * 16, 30 * 16).astype(np.uint16)
    frame[50, 50] = 65535
    assert (predictor(frame).labels == expected).mean() > 0.99
    assert predictor.tile is None and predictor.min_score == 0.3


@pytest.mark.parametrize("squares", [[[0, 1, 1, 0, 1], [1, 0, 1, 0, 0]], [[0, 0]], [[1, 1]]])
def test_format_2_keeps_its_tile_and_the_meaning_of_its_values(squares):
    truth = np.kron(squares, np.ones((64, 32), int))
    image = np.random.default_rng(0).integers(900, 1100, (*truth.shape, 5), np.uint16)
    image[truth == 1, 4] += 3000
    predictor = Predictor(FORMAT_1.with_stem("format-2"))
    result = predictor(image)
    assert result.classes == ("cold", "warm") and predictor.tile == 64
    assert (result.labels == truth).mean() > 0.95


def test_format_1_opens_without_us():
    meta = torch.load(FORMAT_1, weights_only=True)["meta"]
    assert meta["swin_mm"]["format"] == 1
    assert meta["dataset_meta"] == {"classes": ("dark", "light"), "class_ids": [0, 1]}


@pytest.mark.parametrize(
    ("meta", "expected"),
    [
        ({}, {}),
        ({"CLASSES": "balloon", "PALETTE": None}, {"classes": ("balloon",)}),
        ({"dataset_meta": {"CLASSES": [1, 2]}, "CLASSES": ["x"]}, {"classes": ["1", "2"]}),
    ],
)
def test_class_names_of_every_era(meta, expected):
    assert dataset_meta({"meta": meta}) == expected


def test_a_stamp_opens_in_plain_torch(tmp_path):
    odd = dict(a=np.float32(0.5), b=np.arange(2), c=Path("x"), d=(range(2), torch.nn.ReLU))
    checkpoint = read_checkpoint({"w": torch.ones(1)})
    stamp(checkpoint["meta"], Config(odd))
    torch.save(checkpoint, tmp_path / "w.pth")
    config = {"a": 0.5, "b": [0, 1], "c": "x", "d": ([0, 1], "ReLU")}
    meta = torch.load(tmp_path / "w.pth", weights_only=True)["meta"]
    assert meta == {"swin_mm": {"format": 2, "config": config}}


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(UserError, match=r"format 3.*Upgrade"):
        read_checkpoint({"state_dict": {"w": torch.ones(1)}, "meta": {"swin_mm": {"format": 3}}})
