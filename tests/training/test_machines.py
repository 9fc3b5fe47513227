"""Machines that are not this one: other start methods, no OpenMP, a GPU that cannot be used."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from swin_mm import files
from swin_mm.engine import workers
from swin_mm.engine.launch import training_runner
from swin_mm.models import devices

SCRIPT = """
import os, signal, sys
from mmengine import Config
from mmengine.hooks import Hook
from swin_mm.engine.launch import training_runner

class Watch(Hook):
    def before_train_iter(self, runner, **_):
        print("workers", sorted(p.pid for p in __import__("multiprocessing").active_children()))
        if runner.iter == 4:
            os.killpg(0, signal.SIGINT)

runner = training_runner(Config.fromfile(sys.argv[1]), work_dir="run")
runner.register_hook(Watch())
runner.train()
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_fresh_workers_start_once_need_no_guard_and_survive_ctrl_c(
    method, run_config, finished_run, results, tmp_path
):
    name = "mask-rcnn_shuffle-t"
    options = {f"{split}_dataloader.num_workers": 1 for split in ("train", "val")}
    config = run_config(name, options | {"env_cfg.mp_cfg.mp_start_method": method})
    text = "".join(f"{key} = {value!r}\n" for key, value in config.to_dict().items())
    (tmp_path / "my.py").write_text(text)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", "my.py"]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, process_group=0)
    assert job.returncode == 128 + signal.SIGINT, job.stderr
    assert "Traceback" not in job.stderr
    seen = [eval(line[8:]) for line in job.stdout.splitlines() if line.startswith("workers")]
    assert len(seen) == 5 and set(seen[0]) < set(seen[-1]) and len(seen[-1]) == 2
    training_runner(run_config(name), work_dir=tmp_path / "run", resume=True).train()
    results(tmp_path / "run").assert_same_as(finished_run(name))


@pytest.mark.parametrize(
    ("device", "cores", "processes", "shared", "expected"),
    [
        ("cpu", 64, 1, 2**40, 2),
        ("cuda", 64, 1, 2**40, 8),
        ("cuda", 33, 8, 2**40, 4),
        ("cuda", 64, 1, 2**26, 2),
    ],
)
def test_workers_follow_the_machine(device, cores, processes, shared, expected, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: cores)
    monkeypatch.setattr(workers.shutil, "disk_usage", lambda _: SimpleNamespace(free=shared))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert workers.worker_count(torch.device(device)) == expected


def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch):
    monkeypatch.setattr(devices, "warn", (said := []).append)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for tool in (None, "/usr/bin/nvidia-smi"):
        monkeypatch.setattr(devices.shutil, "which", lambda _, tool=tool: tool)
        assert devices.choose_device(None).type == "cpu"
    assert len(said) == 1 and "built without CUDA" in said[0]


def test_a_file_that_a_scanner_holds_is_replaced_a_moment_later(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, Path.replace

    def held(*paths):
        if refusals:
            raise refusals.pop()
        return replace(*paths)

    monkeypatch.setattr(Path, "replace", held)
    with files.atomic_write(tmp_path / "a") as file:
        file.write(b"whole")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"whole"}


@pytest.mark.parametrize(
    "runs",
    [
        "mask-rcnn_swin and bfloat16 or upernet and float32",
        pytest.param("", marks=pytest.mark.slow),
    ],
)
def test_runs_on_a_simulated_gpu(runs, shared):
    if sys.platform != "linux" or not torch.backends.cuda.is_built():
        pytest.skip("needs a Linux build of torch with CUDA")
    tests = Path(__file__).parents[1] / "cuda/test_runs.py"
    command = [sys.executable, "-m", "pytest", str(tests), "-k", runs, "-p", "no:cacheprovider"]
    environment = os.environ | {"SIMULATED_CUDA": "1", "PYTEST_ADDOPTS": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr
