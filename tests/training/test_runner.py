import shutil

import pytest
import torch

from swin_mm.engine import launch
from swin_mm.engine.launch import training_runner
from swin_mm.engine.validation import loss_pipeline, validation_loss
from swin_mm.errors import UserError

DETECTOR = "mask-rcnn_shuffle-t"


@pytest.mark.parametrize(
    ("name", "metric", "epochs"),
    [
        ("upernet_swin-t", "mIoU", [1, 1, 2, 2, 2, 3]),
        (DETECTOR, "coco/segm_mAP", [1, 1, 1, 2, 2, 2]),
    ],
)
def test_metrics_are_those_of_the_best_checkpoint(
    name, metric, epochs, run_config, finished_run, results, tmp_path
):
    run = finished_run(name)
    history, best = run.json("history"), run.checkpoint("best")
    assert [(e["iter"], e["epoch"]) for e in history["train"]] == list(enumerate(epochs, 1))
    assert [entry["iter"] for entry in history["val"]] == [3, 6]
    assert run.json("metrics")[metric] == max(entry[metric] for entry in history["val"])
    assert "optimizer" not in best
    assert list(best["meta"]["dataset_meta"]["classes"]) == ["red", "green", "blue"]

    runner = launch.testing_runner(run_config(name), run.folder / "best.pth", work_dir=tmp_path)
    assert runner.test() == results(tmp_path).json("metrics") == run.json("metrics")


def test_testing_in_a_training_folder_leaves_its_metrics(
    run_config, finished_run, results, tmp_path
):
    folder = shutil.copytree(finished_run().folder, tmp_path / "run")
    config = run_config(options={"test_dataloader.dataset.indices": 1})
    scores = launch.testing_runner(config, folder / "last.pth", work_dir=folder).test()
    assert results(folder / "test").json("metrics") == scores != finished_run().json("metrics")
    results(folder).assert_same_as(finished_run())


def test_batch_one_with_a_quiet_console_and_numbered_checkpoints(
    run_config, results, tmp_path, capsys
):
    options = {
        "train_dataloader.batch_size": 1,
        "effective_batch_size": None,
        "train_cfg.max_iters": 3,
        "default_hooks.checkpoint.interval": 1,
        "default_hooks.checkpoint.max_keep_ckpts": 2,
        "val_loss": True,
        "report": True,
    }
    training_runner(run_config(options=options), work_dir=tmp_path).train()
    names = {path.stem for path in tmp_path.glob("*.pth")}
    assert names == {"last", "best", "iter_2", "iter_3"}
    assert 0 < results(tmp_path).json("history")["val"][0]["loss"] < 5
    assert "loss" not in results(tmp_path).json("metrics")

    output, (log,) = capsys.readouterr(), tmp_path.glob("*.log")
    assert len(output.out.splitlines()) == 3
    assert "mIoU" in (tmp_path / "report.html").read_text()
    assert "3/3" in output.err
    assert "decode_head" in log.read_text()


@pytest.mark.parametrize("name", ["upernet_swin-t", DETECTOR])
def test_validation_loss_fits_the_labels_to_the_resized_image(
    name, run_config, finished_run, tmp_path
):
    """The oracle is the stock pipeline that resizes the labels with the image."""
    config = run_config(name, {"val_dataloader.dataset.indices": 2, "val_loss": True})
    dataset, losses = config.val_dataloader.dataset, []
    load, resize, labels, pack = dataset.pipeline
    resize.scale = (128, 96)
    for dataset.pipeline in ([load, resize, labels, pack], [load, labels, resize, pack]):
        runner = training_runner(config, work_dir=tmp_path)
        runner.load_checkpoint(finished_run(name).folder / "last.pth")
        runner.model.eval()
        losses.append(validation_loss(runner, loss_pipeline(config)))
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_load_from_replaces_the_download_and_renews_other_classes(
    run_config, finished_run, tripwire, tmp_path
):
    classes = dict(classes=("a", "b", "c"))
    config = run_config(options={"load_from": str(finished_run().folder / "last.pth")})
    config.model.backbone.init_cfg = dict(type="Pretrained", checkpoint=str(tmp_path / "none.pth"))
    config.train_dataloader.dataset.metainfo = config.val_dataloader.dataset.metainfo = classes
    runner = training_runner(config, work_dir=tmp_path)
    tripwire(runner, "before_train", 0, lambda r: setattr(r.train_loop, "stop_training", True))
    ours, theirs = runner.train().state_dict(), finished_run().checkpoint()["state_dict"]
    renewed = {key.split(".")[1] for key in ours if not torch.equal(ours[key], theirs[key])}
    assert renewed == {"conv_seg"}


def test_data_of_other_classes_is_not_scored(run_config, finished_run, tmp_path):
    config = run_config()
    config.test_dataloader.dataset.metainfo.classes = ("red", "blue", "green")
    with pytest.raises(UserError, match=r"best\.pth: label 1 is 'blue' there, against 'green'"):
        launch.testing_runner(config, finished_run().folder / "best.pth", work_dir=tmp_path).test()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_dataloader.dataset.data_root": "absent"}, "the data is missing: .*absent"),
        ({"train_dataloader.dataset.img_suffix": ".bmp"}, "no usable image"),
        ({"train_dataloader.dataset.seg_map_suffix": ".bmp"}, r"No such file.*\.bmp"),
        ({"model.auxiliary_head.num_classes": 150}, "num_classes=150, and the data has 3"),
        ({"val_dataloader.dataset.metainfo.classes": ("a", "b")}, "other classes than the train"),
        ({"best_metric": "miou", "train_cfg.max_iters": 1}, "'miou', but validation gives aAcc"),
        ({"optim_wrapper.accumulative_counts": 4}, "set effective_batch_size"),
        ({"default_hooks.checkpoint.out_dir": "elsewhere"}, "out_dir='elsewhere' is not supported"),
        ({"train_cfg.max_iters": 0}, "at least 1"),
        ({"device": "gpu"}, "cannot use the device 'gpu': Expected one of.*--device cpu"),
        ({"train_dataloader.dataset.reduce_zero_label": True}, "masks have 0 and no 3"),
        ({"randomness.seed": -1}, "the seed must be"),
        ({"launcher": "slurm"}, "needs SLURM_PROCID"),
    ],
)
def test_mistakes_get_a_message(options, message, run_config, tmp_path):
    with pytest.raises(UserError, match=message):
        training_runner(run_config(options=options), work_dir=tmp_path).train()


@pytest.mark.parametrize(
    ("classes", "message"),
    [(("red", "gren", "blue"), "no class named gren"), (("blue", "red", "green"), "other names")],
)
def test_a_stock_dataset_that_would_mislabel_is_refused(classes, message, run_config, tmp_path):
    config = run_config(DETECTOR, {"train_dataloader.dataset.metainfo.classes": classes})
    with pytest.raises(UserError, match=message):
        training_runner(config, work_dir=tmp_path).train()
