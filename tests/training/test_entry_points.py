"""Each fault of a long run, through each way of starting one."""

import os
import shutil
import signal
from functools import partial

import pytest
import torch
from mmengine.dataset import BaseDataset

from swin_mm.cli import main
from swin_mm.errors import UserError

ENTRIES = {
    "swin-mm": "upernet_swin-t",
    "train.py": "upernet_swin-t",
    "mmseg": "upernet_swin-t",
    "mmdet": "mask-rcnn_shuffle-t",
}
SIX_STEPS = "train_cfg.max_iters=6", "train_cfg.max_epochs=2"
THREE_STEPS = "train_cfg.max_iters=3", "train_cfg.max_epochs=1"


class Entry:
    def __init__(self, name, run_tool, whole):
        self.whole, self.config, self.by_epoch = whole, whole.folder / "config.py", name == "mmdet"
        self.forkable = ["val_evaluator.type=CocoMetric"] * self.by_epoch  # see `fork`
        if name == "swin-mm":
            self.run = lambda *words: main(["train", *map(str, words)])
        else:
            self.run = partial(run_tool, name)

    def train(self, folder, *options, flags=(), length=SIX_STEPS):
        options = "--cfg-options", length[self.by_epoch], *options
        self.run(self.config, "--work-dir", folder, *flags, *options)

    def refusal(self, *args, **kwargs):
        with pytest.raises((SystemExit, UserError)) as stop:
            self.train(*args, **kwargs)
        return str(stop.value)


@pytest.fixture(params=ENTRIES)
def entry(request, run_tool, finished_run):
    return Entry(request.param, run_tool, finished_run(ENTRIES[request.param]))


def test_a_moved_run_resumes_exactly_without_replaying(entry, results, tmp_path, monkeypatch):
    entry.train(tmp_path / "old", length=THREE_STEPS)
    shutil.move(tmp_path / "old", tmp_path / "new")
    loaded, stock = [], BaseDataset.__getitem__
    monkeypatch.setattr(
        BaseDataset, "__getitem__", lambda self, i: loaded.append(self.test_mode) or stock(self, i)
    )
    entry.train(tmp_path / "new", flags=["--resume"])
    results(tmp_path / "new").assert_same_as(entry.whole)
    assert loaded.count(False) == (5 if entry.by_epoch else 6)


def test_an_empty_folder_has_nothing_to_resume(entry, tmp_path):
    assert "nothing to resume" in entry.refusal(tmp_path, flags=["--resume"])


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(entry, tmp_path):
    entry.train(tmp_path, length=THREE_STEPS)
    before = (tmp_path / "last.pth").read_bytes()
    message = entry.refusal(tmp_path, "optim_wrapper.optimizer.lr=1e30", flags=["--resume"])
    assert "diverged" in message
    assert "holds iteration 3" in message
    assert (tmp_path / "last.pth").read_bytes() == before


def test_a_kill_while_saving_leaves_the_old_checkpoint(entry, results, fork, tmp_path):
    def die_while_saving():
        def save(_checkpoint, file):
            file.write(b"PK half a checkpoint")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)

        torch.save = save
        options = "default_hooks.checkpoint.max_keep_ckpts=1", *entry.forkable
        entry.train(tmp_path, *options, flags=["--resume"])

    entry.train(tmp_path, length=THREE_STEPS)
    job = fork(die_while_saving)
    job.join(120)
    job.terminate()
    assert job.exitcode == -signal.SIGKILL
    assert results(tmp_path).checkpoint()["meta"]["iter"] == 3
    entry.train(tmp_path, flags=["--resume"])
    results(tmp_path).assert_same_as(entry.whole)


def test_two_cpu_processes_train_with_frozen_and_recomputed_stages(
    entry, results, in_two_processes, tmp_path
):
    options = ["model.backbone.frozen_stages=2", "model.backbone.with_cp=True"]
    options += ["find_unused_parameters=True", "effective_batch_size=4"]
    train = partial(entry.train, tmp_path, *options, *entry.forkable, length=THREE_STEPS)
    assert in_two_processes(train) == [0, 0]
    assert "over 2 cpu processes" in "".join(log.read_text() for log in tmp_path.glob("*.log"))
    trained = results(tmp_path).checkpoint()["progress"]["parameters"]
    assert not [name for name in trained if ".stages.1." in name or ".stage2." in name]
    assert [name for name in trained if ".stages.2." in name or ".stage3." in name]
