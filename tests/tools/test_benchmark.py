from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return import_module


@pytest.mark.parametrize("model", ["upernet_swin-t", "cascade-mask-rcnn_swin-t"])
def test_the_baseline_has_our_weights_and_none_of_our_modules(
    tool, tiny_config, monkeypatch, model
):
    models = tool("benchmarks.models")
    monkeypatch.setattr(models, "load_config", lambda name, _: tiny_config(name))
    ours, stock = (
        models.build(models.model_config(model, stock=stock).model, torch.device("cpu"))
        for stock in (False, True)
    )
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert type(ours).__module__.startswith("swin_mm")
    assert not [m for m in stock.modules() if type(m).__module__.startswith("swin_mm")]


def test_wrong_outputs_are_noticed(tool):
    agreement, random = tool("benchmarks.agreement"), np.random.default_rng(0)
    found = {
        "boxes": 100 * random.random((10, 4)),
        "scores": random.random(10),
        "labels": np.arange(10.0),
        "masks": random.random((10, 8, 8)).round(),
    }
    assert agreement.detections({key: value[::-1] for key, value in found.items()}, found, 1e-4)[0]
    assert not agreement.detections({key: value[1:] for key, value in found.items()}, found, 1e-4)[
        0
    ]
    for check in (agreement.values, agreement.identical, agreement.detections):
        assert check(found, found, 1e-4)[0]
        for key in found:
            for factor in (1.001, np.nan):
                assert not check(found | {key: found[key] * factor}, found, 1e-4)[0]


@pytest.mark.parametrize(
    "model", ["upernet_swin-t", "mask-rcnn_swin-t", "cascade-mask-rcnn_shuffle-t"]
)
def test_counts_match_the_papers(tool, model):
    complexity = tool("benchmarks.complexity")
    size, millions, billions = complexity.PUBLISHED[model]
    parameters, multiply_adds = complexity.count(model, size)
    assert round(parameters / 1e6) == millions
    assert multiply_adds / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize("arguments", [["nothing"], ["--repeats", "0"], ["--scale", "-1"]])
def test_bad_arguments_are_refused(tool, arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        tool("benchmark").main(arguments)
    assert arguments[-1] in capsys.readouterr().err


@pytest.mark.slow
def test_a_row_runs_in_separate_processes(tool, capsys):
    assert tool("benchmark").main(["coco", "--scale", "0.15", "--repeats", "1"]) == 0
    assert capsys.readouterr().out.endswith("| identical |\n")
