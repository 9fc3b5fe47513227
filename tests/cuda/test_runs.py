"""Train, resume, test and predict on the GPU. Without one, tests/training runs this simulated."""

import json
import math

import numpy as np
import pytest
import torch

import swin_mm

HEADS = ["mask-rcnn_swin-t", "cascade-mask-rcnn_shuffle-t", "upernet_swin-t"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", HEADS)
def test_a_run_from_start_to_end(cuda, tiny_config, shapes, tmp_path, name, precision):
    amp, options = precision != "float32", {"report": False, "optim_wrapper.dtype": precision}
    settings = dict(work_dir=tmp_path, size=64, seed=0, amp=amp, cfg_options=options)
    swin_mm.train(tiny_config(name), shapes, epochs=1, **settings)
    run = swin_mm.train(tiny_config(name), shapes, epochs=2, resume=True, **settings)
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert f"1 cuda process; {precision}" in logs.replace("; BatchNorm sees 2 at a time", "")
    losses = [step["loss"] for step in json.loads((tmp_path / "history.json").read_text())["train"]]
    assert len(losses) == 6 and all(map(math.isfinite, losses))
    saved = torch.load(tmp_path / "last.pth", weights_only=True)
    assert all(tensor.is_cpu for tensor in saved["state_dict"].values())

    scores = swin_mm.test(run.checkpoint, amp=amp, cfg_options=options)
    assert scores == pytest.approx(run.metrics, abs=2 if "mIoU" in scores else 0.02)

    image = next((shapes / "test").glob("*.png"))
    found = swin_mm.Predictor(run.checkpoint, amp=amp)(image)
    expected = swin_mm.Predictor(run.checkpoint, device="cpu")(image)
    if "mIoU" in scores:
        assert np.mean(found.labels == expected.labels) > (0.9 if amp else 0.99)
    else:
        assert found.scores[0] == pytest.approx(expected.scores[0], rel=0.1 if amp else 0.01)
