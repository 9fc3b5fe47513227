import errno
import os
import random
import resource
import signal
import time
from contextlib import closing, suppress

import pytest
import torch
from torch.utils.data import DataLoader

from swin_mm.engine import record
from swin_mm.engine.launch import training_runner
from swin_mm.engine.stopping import StopRequest, explaining_shortages
from swin_mm.engine.workers import Workers
from swin_mm.errors import UserError

WORKERS = {"train_dataloader.num_workers": 2, "val_dataloader.num_workers": 1}


def wait_for(condition, process):
    while process.is_alive() and not condition():
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("number", "point", "iteration"),
    [(signal.SIGTERM, "before_train_iter", 1), (signal.SIGINT, "before_val_iter", 3)],
)
def test_a_signal_to_the_whole_job_saves_and_exits_quietly(
    number, point, iteration, run_config, results, tripwire, fork, tmp_path, capfd
):
    def train():
        runner = training_runner(run_config(options=WORKERS), work_dir=tmp_path)
        tripwire(runner, point, iteration, lambda _: os.killpg(os.getpid(), number)).train()

    job = fork(train)
    job.join(60)
    assert job.exitcode == 128 + number
    saved, output = results(tmp_path).checkpoint()["meta"]["iter"], capfd.readouterr()
    assert saved == iteration + (point == "before_train_iter")
    assert f"holds iteration {saved}; --resume" in output.out
    assert "Traceback" not in output.err


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments_changes_nothing(kills, run_config, results, fork, tmp_path):
    """Every other kill comes during a save. The killed run's workers outlive it for a while."""
    options = {
        "train_cfg.max_iters": 6 if kills < 10 else 24,
        "param_scheduler.1.end": 24,
        "train_dataloader.num_workers": 1,
        "default_hooks.checkpoint.interval": 2,
    }
    config, moments = run_config(options=options), random.Random(0)
    started = time.monotonic()
    training_runner(config, work_dir=tmp_path / "whole").train()
    duration = time.monotonic() - started

    def train(folder):
        resume = any((folder / name).exists() for name in ("last.pth", ".unsaved"))
        training_runner(config, work_dir=folder, resume=resume).train()

    folders, jobs, killed, in_saves = [tmp_path / "0"], [], 0, 0
    while killed < kills:
        folder = folders[-1]
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        jobs.append(job := fork(train, folder))
        job.join(moments.uniform(0, duration / 2))
        if killed % 2:
            wait_for(lambda folder=folder: any(folder.glob(".*.pth.partial")), job)
            time.sleep(moments.uniform(0, 0.03))
        job.kill()
        while job.is_alive():  # `join` would wait for the workers too
            time.sleep(0.001)
        assert job.exitcode in (0, -signal.SIGKILL)
        if job.exitcode:
            killed += 1
            in_saves += any(folder.glob(".*.pth.partial"))
        else:
            folders.append(tmp_path / str(len(folders)))
    train(folders[-1])
    for job in jobs:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)

    print(f"{killed} kills, {in_saves} of them during a save, over {len(folders)} runs")
    assert in_saves >= kills // 5
    for folder in folders:
        results(folder).assert_same_as(results(tmp_path / "whole"))


def test_a_full_disk_leaves_the_previous_checkpoint_whole(
    run_config, finished_run, results, tripwire, tmp_path
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(_runner):
        room = (tmp_path / "last.pth").stat().st_size // 2
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    runner = training_runner(run_config(), work_dir=tmp_path)
    try:
        with pytest.raises(UserError, match=r"cannot write .*last\.pth.*--resume"):
            tripwire(runner, "before_train_iter", 5, fill_disk).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert results(tmp_path).checkpoint()["meta"]["iter"] == 3
    assert not list(tmp_path.glob(".*.partial"))
    training_runner(run_config(), work_dir=tmp_path, resume=True).train()
    results(tmp_path).assert_same_as(finished_run())


def test_a_disk_that_is_full_from_the_start_gets_one_message(run_config, tmp_path, monkeypatch):
    def dump(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    config = run_config()
    monkeypatch.setattr(type(config), "dump", dump)
    with pytest.raises(UserError, match="the disk is full"):
        training_runner(config, work_dir=tmp_path)


def test_a_slow_run_saves_between_its_intervals(run_config, tripwire, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "SAVE_SECONDS", 0)
    runner = training_runner(run_config(), work_dir=tmp_path)
    with pytest.raises(UserError, match=r"out of memory.*--batch-size.*--amp.*with_cp"):
        tripwire(runner, "before_train_iter", 1, lambda _: torch.empty(2**58)).train()
    assert torch.load(tmp_path / "last.pth")["meta"]["iter"] == 1


def test_other_errors_are_not_blamed_on_memory():
    with pytest.raises(RuntimeError, match="shapes"), explaining_shortages():
        torch.ones(2, 3) @ torch.ones(2, 3)


def test_a_workers_user_error_arrives_without_its_traceback():
    def refuse(_batch):
        raise UserError("a.png is unreadable")

    batches = Workers(
        [0], DataLoader([0], num_workers=1), "fork", StopRequest(), sampler=[0], collate_fn=refuse
    )
    with closing(batches), pytest.raises(UserError, match=r"^a\.png is unreadable$"):
        next(iter(batches))
