"""Going on from a checkpoint, comparing runs, and following them in TensorBoard."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swin_mm
from swin_mm.cli import main
from swin_mm.data.shapes import write_shapes
from swin_mm.models.family import ClassLayer
from swin_mm.weights.adapt import carry_rows

FROZEN = {"optim_wrapper.optimizer.lr": 0.0, "report": False}


def edit(folder, change):
    for path in folder.rglob("annotations.json"):
        labels = json.loads(path.read_text())
        change(labels)
        path.write_text(json.dumps(labels))


def splits(run):
    meta = torch.load(run.work_dir / "last.pth")["meta"]
    return {name: {x for x in text.split() if x[0] != "@"} for name, text in meta["splits"].items()}


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    """Two folders with no splits. The second's images have a fourth class, listed first."""
    root = tmp_path_factory.mktemp("batches")
    write_shapes(root, {"monday": 6, "friday": 6})

    def add_a_class(labels):
        labels["categories"].append(dict(id=0, name="coin"))
        for annotation in labels["annotations"][::3]:
            annotation["category_id"] = 0

    edit(root / "friday", add_a_class)
    return root / "monday", root / "friday"


@pytest.mark.parametrize(
    ("name", "flags"), [("mask-rcnn_swin-t", {"size": 96}), ("upernet_swin-t", {"tile": 128})]
)
def test_a_run_goes_on_with_its_scale_its_rows_and_its_splits(
    name, flags, tiny_config, batches, tmp_path
):
    common = dict(epochs=1, seed=0, cfg_options=FROZEN)
    first = swin_mm.train(tiny_config(name), batches[0], work_dir=tmp_path / "a", **flags, **common)
    second = swin_mm.train(first.checkpoint, batches[::-1], work_dir=tmp_path / "b", **common)
    old, new = (swin_mm.Predictor(run.checkpoint) for run in (first, second))
    assert (new.tile, new.pipeline.steps) == (old.tile, old.pipeline.steps)
    assert [own for own in new.classes if own != "background"] == [
        "coin",
        "disc",
        "triangle",
        "star",
    ]

    before, after = (torch.load(run.checkpoint)["state_dict"] for run in (first, second))
    layers = [key for key in before if before[key].shape != after[key].shape]
    assert len(layers) == (4 if "uper" in name else 6)
    for key in layers:
        rows = 4 if "fc_reg" in key else 1
        for label, own in enumerate(old.classes):
            assert (
                after[key].split(rows)[new.classes.index(own)].equal(before[key].split(rows)[label])
            )
        assert "fc_cls" not in key or after[key][-1].equal(before[key][-1])

    assert splits(first)["val"] < splits(second)["val"]
    assert splits(first)["train"] < splits(second)["train"]
    assert swin_mm.test(second.checkpoint, cfg_options={"report": False}) == second.metrics

    # Data whose validation split is what the first run trained on.
    shutil.copytree(batches[0], tmp_path / "swapped/val")
    shutil.copytree(batches[1], tmp_path / "swapped/train")
    third = swin_mm.train(first.checkpoint, tmp_path / "swapped", work_dir=tmp_path / "c", **common)
    assert splits(third)["val"] == splits(first)["val"]
    swin_mm.train(first.checkpoint, work_dir=tmp_path / "c", resume=True, epochs=2)
    assert splits(third)["val"] == splits(first)["val"]

    found = swin_mm.compare(first.work_dir, second.work_dir)
    rows = {line.split()[0]: line.split()[1:] for line in str(found).splitlines() if line}
    assert rows["data"] == ["monday", "friday", "+", "monday"] and "epochs" not in rows
    assert rows["coin"][-2] == "-" and "scored on different images" in str(found)
    assert found["runs"]["b"]["scores"] == second.metrics and found["runs"]["b"]["seconds"] > 0
    assert "different images" not in str(swin_mm.compare(second.work_dir, second.work_dir / "test"))


def test_rows_that_repeat_for_each_anchor_are_carried():
    rows = carry_rows(torch.tensor([1, 2, 3, 4.0]), torch.zeros(6), [*"ab"], [*"bca"], ClassLayer())
    assert rows.tolist() == [2, 0, 1, 4, 0, 3]


def test_a_models_own_labels_train_without_a_score(tiny_config, shapes, tmp_path, capsys):
    common = dict(epochs=1, size=64, cfg_options={"report": False})
    first = swin_mm.train(
        tiny_config("mask-rcnn_swin-t"), shapes, work_dir=tmp_path / "a", **common
    )
    swin_mm.predict(first.checkpoint, shapes / "test", tmp_path / "out", labels="yolo", min_score=0)
    second = swin_mm.train(
        first.checkpoint, tmp_path / "out/labels", work_dir=tmp_path / "b", epochs=1
    )
    assert (second.metrics, second.checkpoint.name) == ({}, "last.pth")
    assert swin_mm.test(second.checkpoint, data=shapes).keys() == first.metrics.keys()
    with pytest.raises(SystemExit, match=r"b has no metrics\.json"):
        main(["compare", str(first.work_dir), str(second.work_dir)])


def test_tensorboard_receives_losses_and_scores(tiny_config, shapes, tmp_path):
    options = {"visualizer.vis_backends.0.type": "TensorboardVisBackend", "report": False}
    settings = dict(epochs=1, size=64, work_dir=tmp_path, cfg_options=options)
    run = swin_mm.train(tiny_config("upernet_swin-t"), shapes, **settings)
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    assert events.Scalars("mIoU")[-1].value == pytest.approx(run.metrics["mIoU"])
    losses = [step["loss"] for step in json.loads((tmp_path / "history.json").read_text())["train"]]
    assert events.Scalars("loss")[-1].value == pytest.approx(sum(losses) / len(losses), rel=1e-4)
