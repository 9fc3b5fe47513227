import shutil
import signal

import pytest
import torch
from mmengine.config import Config

from swin_mm.engine.launch import training_runner
from swin_mm.engine.workdir import lock_work_dir
from swin_mm.errors import UserError

DETECTOR = "mask-rcnn_shuffle-t"


class Crash(Exception):
    pass


def crash(_runner):
    raise Crash


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run().folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "number", "iteration"),
    [("upernet_swin-t", signal.SIGINT, 2), (DETECTOR, signal.SIGTERM, 4)],
)
def test_a_signalled_run_saves_and_resumes_exactly_in_a_moved_folder(
    name, number, iteration, run_config, finished_run, results, tripwire, tmp_path
):
    runner = training_runner(run_config(name), work_dir=tmp_path / "a")
    tripwire(runner, "before_train_iter", iteration - 1, lambda _: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stop:
        runner.train()
    assert stop.value.code == 128 + number
    assert results(tmp_path / "a").checkpoint()["meta"]["iter"] == iteration

    moved = (tmp_path / "a").rename(tmp_path / "b")
    config = run_config(name, {"train_dataloader.num_workers": 2, "randomness.seed": None})
    training_runner(config, work_dir=moved, resume=True).train()
    results(moved).assert_same_as(finished_run(name))


def test_a_crash_between_a_save_and_its_validation_loses_no_score(
    run_config, finished_run, results, tripwire, tmp_path
):
    with pytest.raises(Crash):
        tripwire(training_runner(run_config(), work_dir=tmp_path), "before_val", 3, crash).train()
    assert not (tmp_path / "best.pth").exists()
    training_runner(run_config(), work_dir=tmp_path, resume=True).train()
    results(tmp_path).assert_same_as(finished_run())


def test_metrics_follow_best_pth_after_a_crash_between_the_two(
    run_config, finished_run, results, copied_run
):
    (copied_run / "metrics.json").write_text('{"mIoU": 0}')
    training_runner(run_config(), work_dir=copied_run, resume=True).train()
    results(copied_run).assert_same_as(finished_run())


def test_a_short_run_extended_elsewhere_equals_the_long_one(
    run_config, finished_run, results, tmp_path
):
    """Also its schedule, which the short run laid out otherwise."""
    short = run_config(options={"train_cfg.max_iters": 3})
    short.param_scheduler[1].end = 4
    short.param_scheduler[1].power = 2.0
    training_runner(short, work_dir=tmp_path / "short").train()
    last = tmp_path / "short/last.pth"
    training_runner(run_config(), work_dir=tmp_path / "long", resume=last).train()
    results(tmp_path / "long").assert_same_as(finished_run())


def test_a_moving_average_and_clipping_resume_exactly(run_config, results, tripwire, tmp_path):
    options = {"custom_hooks": [dict(type="EMAHook", momentum=0.3)], "train_cfg.max_iters": 4}
    config = run_config(options=options | {"optim_wrapper.clip_grad.max_norm": 0.1})
    training_runner(config, work_dir=tmp_path / "a").train()
    with pytest.raises(Crash):
        tripwire(training_runner(config, work_dir=tmp_path / "b"), "after_val", 3, crash).train()
    training_runner(config, work_dir=tmp_path / "b", resume=True).train()
    results(tmp_path / "b").assert_same_as(results(tmp_path / "a"))


def test_a_run_that_saved_nothing_starts_again_from_its_own_weights(
    run_config, finished_run, tripwire, tmp_path
):
    source = finished_run().folder / "best.pth"
    first = training_runner(run_config(options=dict(load_from=str(source))), work_dir=tmp_path)
    again = training_runner(run_config(), work_dir=tmp_path, resume=True)
    for runner in (first, again):
        with pytest.raises(Crash):
            tripwire(runner, "before_train_iter", 0, crash).train()
        expected = finished_run().checkpoint("best")["state_dict"]
        torch.testing.assert_close(runner.network.state_dict(), expected, rtol=0, atol=0)


def test_the_saved_config_repeats_the_run_and_spares_the_users_own(finished_run, results, tmp_path):
    config = Config.fromfile(finished_run().folder / "config.py")
    (tmp_path / "config.py").write_text("mine = True\n")
    training_runner(config, work_dir=tmp_path).train()
    results(tmp_path).assert_same_as(finished_run())
    assert (tmp_path / "config.py").read_text() == "mine = True\n"


def test_there_is_nothing_to_resume_in_an_empty_folder(run_config, tmp_path):
    with pytest.raises(UserError, match="nothing to resume"):
        training_runner(run_config(), work_dir=tmp_path, resume=True).train()


def test_resuming_from_weights_alone_names_the_flag(run_config, copied_run):
    with pytest.raises(UserError, match=r"best\.pth: it has weights only.*--weights"):
        training_runner(run_config(), work_dir=copied_run, resume=copied_run / "best.pth").train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effective_batch_size": 4}, "images a step was 2 and is now 4"),
        ({"train_dataloader.dataset.indices": 4}, "training images was 5 and is now 4"),
        ({"model.backbone.frozen_stages": 1}, "only one of the two runs trains backbone"),
        ({"train_cfg.max_iters": 5}, "at iteration 6, and this run ends at 5"),
    ],
)
def test_a_different_run_cannot_be_resumed(options, message, run_config, copied_run):
    with pytest.raises(UserError, match=message):
        training_runner(run_config(options=options), work_dir=copied_run, resume=True).train()


def test_an_earlier_runs_files_are_never_overwritten(run_config, finished_run, copied_run):
    before = {path: path.read_bytes() for path in copied_run.glob("*.[pj]*")}
    for resume in (False, finished_run().folder / "last.pth"):
        config = run_config(options={"randomness.seed": 1})
        with pytest.raises(UserError, match="checkpoints of an earlier run"):
            training_runner(config, work_dir=copied_run, resume=resume).train()
    assert len(before) >= 5
    assert {path: path.read_bytes() for path in before} == before


def test_two_runs_cannot_share_a_folder(run_config, tmp_path):
    with lock_work_dir(tmp_path), pytest.raises(UserError, match="another run is using"):
        training_runner(run_config(), work_dir=tmp_path).train()
