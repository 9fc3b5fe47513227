import platform
import subprocess
import sys
from unittest import mock

import pytest
import torch

from swin_mm.engine import heap, launch

KEEP, RESTORE = mock.call.mallopt(-4, 0), mock.call.mallopt(-4, 65536)  # see mallopt(3)
RELEASE = mock.call.malloc_trim(0)

# In a new process: once an allocation has failed, glibc serves the thread from another heap.
PROGRAM = """
import resource, torch
from swin_mm.engine import heap
from swin_mm.engine.heap import keeping_freed_memory, release_freed_memory

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def kept(free=True):
    if free:
        torch.ones(300 << 20, dtype=torch.uint8)
    print(resident() - start > 150 << 20)

heap.is_allowed, start = True, resident()
with keeping_freed_memory(torch.device("cpu")):
    kept()
    release_freed_memory()
    kept(free=False)
    kept()
kept(free=False)
"""


@pytest.fixture
def glibc(monkeypatch):
    monkeypatch.setattr(heap, "_GLIBC", library := mock.Mock())
    monkeypatch.setattr(heap, "is_allowed", True)
    return library


def test_a_users_program_keeps_its_malloc(run_config, glibc, monkeypatch, tmp_path):
    monkeypatch.setattr(heap, "is_allowed", False)
    launch.training_runner(
        run_config(options={"train_cfg.max_iters": 1}), work_dir=tmp_path
    ).train()
    assert not glibc.mock_calls


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_until_it_is_released():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert output.split() == ["True", "False", "True", "False"]


def test_a_detector_keeps_it_but_not_for_its_data_workers(run_config, glibc, tmp_path):
    options = {"val_dataloader.num_workers": 1, "train_cfg.max_epochs": 1}
    launch.training_runner(run_config("mask-rcnn_swin-t", options), work_dir=tmp_path).train()
    calls = [call for call in glibc.mock_calls if call in (KEEP, RESTORE, RELEASE)]
    assert calls == [KEEP, RELEASE, RESTORE, RELEASE]


def test_a_segmentor_keeps_it_in_training_and_testing(run_config, glibc, tmp_path):
    config = run_config(options={"train_cfg.max_iters": 1})
    launch.training_runner(config, work_dir=tmp_path).train()
    assert KEEP in glibc.mock_calls
    glibc.reset_mock()
    launch.testing_runner(run_config(), tmp_path / "last.pth", work_dir=tmp_path).test()
    assert KEEP in glibc.mock_calls


@pytest.mark.parametrize("tuned", [False, True])
def test_malloc_is_restored_after_an_error_and_left_alone_if_tuned(glibc, monkeypatch, tuned):
    if tuned:
        monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
    with pytest.raises(KeyError), heap.keeping_freed_memory(torch.device("cpu")):
        raise KeyError
    settings = dict(call.args for call in glibc.mallopt.call_args_list)
    assert settings == ({} if tuned else {-4: 65536, -3: 2**25, -1: 2**26})
