import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from swin_mm.engine import launch
from swin_mm.engine.launch import training_runner
from swin_mm.errors import UserError
from swin_mm.openmmlab.config import load_config

TOOLS = Path(__file__).parents[2] / "tools"
SETTINGS = {
    "frozen": {"model.backbone.frozen_stages": 2},
    "checkpointed": {"model.backbone.with_cp": True, "find_unused_parameters": True},
    # The second process gets images 1 and 3, which have no objects.
    "empty": {
        "train_dataloader.batch_size": 1,
        "train_dataloader.batch_sampler": None,
        "train_dataloader.sampler.shuffle": False,
        "train_dataloader.dataset.ann_file": "half-empty.json",
        "train_dataloader.dataset.filter_cfg": None,
        "train_dataloader.dataset.indices": 4,
        "effective_batch_size": 2,
    },
}
QUICK = [
    ("upernet_shuffle-t", "checkpointed"),
    ("cascade-mask-rcnn_swin-t", "empty"),
    ("upernet_swin-t", "frozen"),
]
MATRIX = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for head in ("mask-rcnn", "cascade-mask-rcnn", "upernet")
    for backbone in ("swin-t", "shuffle-t")
    for setting in SETTINGS
    if (case := (f"{head}_{backbone}", setting)) and (head, setting) != ("upernet", "empty")
]


@pytest.mark.parametrize(("name", "setting"), MATRIX)
def test_two_processes_equal_two_accumulated_batches(
    name, setting, run_config, results, in_two_processes, tmp_path
):
    """At four images a step, the epoch's last step has no work for the second process."""
    config = run_config(name, dict(effective_batch_size=4) | SETTINGS[setting])
    config.merge_from_dict(dict(val_cfg=None, val_dataloader=None, val_evaluator=None))
    config.train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=1)
    if name.startswith("upernet"):  # one image's pooled BatchNorm reads the running statistics
        config.train_dataloader.dataset.indices = [0, 1, 2, 3, 4, 0]
    # Adam would blow the rounding error of a zero gradient up to a whole step.
    config.optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.01))
    plain = load_config(config, {"model.backbone.with_cp": False})
    model = training_runner(plain, work_dir=tmp_path / "one").train()
    codes = in_two_processes(lambda: training_runner(config, work_dir=tmp_path / "two").train())
    assert codes == [0, 0]

    one, two = results(tmp_path / "one"), results(tmp_path / "two")
    trained = two.checkpoint()["state_dict"]
    for key, parameter in model.named_parameters():
        torch.testing.assert_close(trained[key], parameter, rtol=1e-5, atol=1e-7)
    losses = [[entry["loss"] for entry in run.json("history")["train"]] for run in (one, two)]
    assert len(losses[0]) == 2
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize("name", ["upernet_swin-t", "mask-rcnn_shuffle-t"])
def test_two_slurm_tasks_score_five_images_as_one_process_does(
    name, run_config, finished_run, results, in_two_processes, tmp_path
):
    config, checkpoint = run_config(name), finished_run(name).folder / "best.pth"
    config.test_evaluator.type = config.test_evaluator.type.replace("swin_mm.Coco", "Coco")
    alone = launch.testing_runner(config, checkpoint, work_dir=tmp_path / "one").test()
    config.launcher = "slurm"

    def score():
        runner = launch.testing_runner(config, checkpoint, work_dir=tmp_path)
        assert len(runner.test_dataloader) == 3
        assert runner.test() == alone

    assert in_two_processes(score, ("SLURM_PROCID", "SLURM_NTASKS")) == [0, 0]
    assert results(tmp_path).json("metrics") == alone
    assert max(alone.values()) > 0


def test_a_signal_to_one_process_stops_both_and_they_resume_exactly(
    run_config, results, tripwire, in_two_processes, tmp_path
):
    config = run_config(options=dict(effective_batch_size=4, val_loss=True))
    config.train_cfg.max_iters = 3

    def interrupt():
        runner = training_runner(config, work_dir=tmp_path / "a")
        if runner.rank == 1:
            tripwire(runner, "before_train_iter", 1, lambda _: signal.raise_signal(signal.SIGTERM))
        runner.train()

    def finish():
        training_runner(config, work_dir=tmp_path / "a", resume=True).train()
        training_runner(config, work_dir=tmp_path / "b").train()

    assert in_two_processes(interrupt) == [143, 143]
    assert in_two_processes(finish) == [0, 0]
    results(tmp_path / "a").assert_same_as(results(tmp_path / "b"))
    # The scores are the saved model's, though each process gathered its own BatchNorm statistics.
    alone = launch.testing_runner(config, tmp_path / "a/best.pth", work_dir=tmp_path).test()
    assert alone == results(tmp_path / "a").json("metrics")


def test_one_processs_bad_loss_stops_both_and_names_its_image(
    run_config, in_two_processes, tmp_path
):
    config = run_config(options={"train_dataloader.sampler.shuffle": False})

    def train():
        runner = training_runner(config, work_dir=tmp_path)
        if runner.rank == 1:
            runner.network.auxiliary_head.loss_decode.loss_weight = torch.nan
        with pytest.raises(UserError, match=r"1: aux.loss_ce is nan, on [^,]*1\.png\. No check"):
            runner.train()

    assert in_two_processes(train) == [0, 0]


@pytest.mark.slow
def test_the_shell_scripts_on_one_node_and_on_two(finished_run, results, free_port, tmp_path):
    config = finished_run("mask-rcnn_shuffle-t").folder / "config.py"
    common = os.environ | dict(PYTHON=sys.executable, GLOO_SOCKET_IFNAME="lo", PORT=free_port())
    command = [TOOLS / "dist_train.sh", config, "1", "--work-dir", tmp_path / "run"]
    nodes = [
        subprocess.Popen(command, env=common | dict(NNODES="2", NODE_RANK=rank)) for rank in "01"
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    command = [TOOLS / "dist_test.sh", config, tmp_path / "run/best.pth", "2"]
    subprocess.run([*command, "--work-dir", tmp_path], env=common, check=True, timeout=300)
    assert results(tmp_path).json("metrics") == results(tmp_path / "run").json("metrics")
