import platform
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch

from swin_mm.training import heap, launch
from swin_mm.training.launch import training_runner

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
DETECTOR, MIB = "mask-rcnn_swin-t", 300


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def keeps_a_freed_block():
    block = torch.ones(MIB << 20, dtype=torch.uint8)
    before = resident_mib()
    del block
    return before - resident_mib() < MIB / 2


def test_training_keeps_freed_memory_until_it_ends(run_config, tripwire, tmp_path):
    seen, runner = [], training_runner(run_config(DETECTOR), work_dir=tmp_path)
    tripwire(runner, "after_train_iter", 5, lambda _: seen.append(keeps_a_freed_block()))
    tripwire(runner, "after_val", 6, lambda _: seen.append(resident_mib()))
    tripwire(runner, "after_train", 6, lambda _: seen.append(resident_mib()))
    runner.train()
    kept, during, after = seen
    assert kept and during - after > MIB / 2


def test_data_workers_start_without_it(run_config, tripwire, tmp_path):
    config = run_config(DETECTOR, {"val_dataloader.num_workers": 1, "train_cfg.max_epochs": 1})
    seen, runner = [], training_runner(config, work_dir=tmp_path)
    tripwire(runner, "before_val", 3, lambda _: seen.append(keeps_a_freed_block()))
    for point in ("before_val_epoch", "after_val"):
        tripwire(runner, point, 3, lambda _: seen.append(resident_mib()))
    runner.train()
    kept, before, after = seen
    assert kept and before - after > MIB / 2


def test_a_segmentor_keeps_it_only_when_tested(run_config, tmp_path, monkeypatch):
    monkeypatch.setattr(heap, "_GLIBC", glibc := mock.Mock())
    training_runner(run_config(options={"train_cfg.max_iters": 1}), work_dir=tmp_path).train()
    glibc.mallopt.assert_not_called()
    launch.testing_runner(run_config(), tmp_path / "last.pth", work_dir=tmp_path).test()
    glibc.mallopt.assert_any_call(-4, 0)


@pytest.mark.parametrize("tuned", [False, True])
def test_malloc_is_restored_after_an_error_and_left_alone_if_tuned(monkeypatch, tuned):
    monkeypatch.setattr(heap, "_GLIBC", glibc := mock.Mock())
    if tuned:
        monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
    with pytest.raises(KeyError), heap.keeping_freed_memory(torch.device("cpu")):
        raise KeyError
    settings = dict(call.args for call in glibc.mallopt.call_args_list)
    assert settings == ({} if tuned else {-4: 65536, -3: 2**25, -1: 2**26})  # see mallopt(3)
