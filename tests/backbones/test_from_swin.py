import cv2
import numpy as np
import pytest
import torch

import swin_mm
from swin_mm.engine import from_swin

TINY = dict(embed_dims=32, depths=[2, 1, 1, 1], num_heads=[1, 2, 4, 8])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(from_swin, "_STEM_STEPS", 40)
    monkeypatch.setattr(from_swin, "_CROPS", 16)


def swin(**options):
    torch.manual_seed(0)
    (model := swin_mm.SwinTransformer(**options)).init_weights()
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and "table" not in name:  # so that every branch matters
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return model.eval()


@torch.no_grad()
@pytest.mark.parametrize("bands", [3, 9])
def test_shuffles_maps_follow_swins_on_other_images(bands):
    coarse = np.random.default_rng(0).normal(size=(72, 8, 8, bands)).astype(np.float32)
    images = torch.tensor(np.array([cv2.resize(x, (96, 96)) for x in coarse])).permute(0, 3, 1, 2)
    teacher, student = (
        swin(**TINY, in_channels=bands),
        swin_mm.ShuffleTransformer(**TINY, in_channels=bands),
    )
    student.init_weights()
    from_swin.fit_to_swin(student, teacher, images[8:])
    for ours, theirs in zip(student(images[:8]), teacher(images[:8]), strict=True):
        pair = torch.stack([(x - x.mean((0, 2, 3), True)).flatten() for x in (ours, theirs)])
        assert pair.corrcoef()[0, 1] > 0.5


@pytest.mark.parametrize(("size", "name"), [("t", "tiny"), ("s", "small"), ("b", "base")])
def test_data_takes_swins_weights_and_a_published_config_asks_for_the_authors(size, name, shapes):
    start = swin_mm.make_config(f"upernet_shuffle-{size}", shapes).model.backbone.init_cfg
    assert start.type == "swin_mm.FromSwin" and f"swin_{name}_" in start.checkpoint
    published = swin_mm.make_config(f"upernet_shuffle-{size}").model.backbone.init_cfg
    with pytest.raises(swin_mm.UserError, match=r"(?s)Google Drive.*--weights FILE"):
        swin_mm.weights.read_checkpoint(published.checkpoint)


@pytest.mark.parametrize(
    "name", ["mask-rcnn_shuffle-t", "retinanet_shuffle-t", "upernet_shuffle-t"]
)
def test_a_run_derives_its_start_once_and_by_its_seed(name, tiny_config, shapes, tmp_path, capsys):
    config = tiny_config(name)
    shape = {key: config.model.backbone[key] for key in TINY}
    torch.save(swin(**shape).state_dict(), tmp_path / "swin.pth")
    settings = dict(size=64, epochs=1, seed=0, weights=tmp_path / "swin.pth")
    settings["cfg_options"] = {"report": False}
    runs = [swin_mm.train(config, shapes, work_dir=tmp_path / n, **settings) for n in "ab"]
    states = (torch.load(run.checkpoint)["state_dict"] for run in runs)
    torch.testing.assert_close(*states, rtol=0, atol=0)
    swin_mm.train(config, work_dir=tmp_path / "a", resume=True, epochs=2)
    assert capsys.readouterr().out.count("Deriving Shuffle's starting weights from") == 2


@pytest.mark.slow
@pytest.mark.parametrize("size", "sb")
def test_the_larger_sizes_on_stand_ins(size, shapes, tmp_path):
    config = swin_mm.make_config(f"upernet_shuffle-{size}")
    shape = {key: config.model.backbone[key] for key in TINY}
    torch.save(swin(**shape).state_dict(), tmp_path / "swin.pth")
    settings = dict(size=64, epochs=1, weights=tmp_path / "swin.pth", work_dir=tmp_path)
    assert swin_mm.train(config, shapes, **settings).metrics["aAcc"] > 0
