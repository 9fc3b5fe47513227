"""The device and the process group, and what the processes must agree on."""

import atexit
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from mmengine import dist
from mmengine.config import Config
from mmengine.model import MMDistributedDataParallel
from torch import nn

from swin_mm.errors import UserError

# Where each launcher puts a process's rank and the number of processes.
_LAUNCHERS = {
    "pytorch": ("RANK", "WORLD_SIZE"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
}


def find_launcher(launcher: str) -> str:
    """Under torchrun, join the other processes even if `--launcher` was forgotten."""
    if launcher == "none" and "RANK" in os.environ and int(os.getenv("WORLD_SIZE", "1")) > 1:
        return "pytorch"
    return launcher


def process_count() -> int:
    """How many processes `swin-mm train` runs in, also before they have met."""
    if dist.is_distributed():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if find_launcher("none") != "none" else 1


def join_processes(launcher: str, device: str | None, settings: dict[str, Any]) -> None:
    """Start the process group: as mmengine does on GPUs, and over gloo on CPUs."""
    rank, size = _LAUNCHERS[launcher]
    if rank not in os.environ or size not in os.environ:
        raise UserError(
            f"--launcher {launcher} needs {rank} and {size} to be set; start the run through "
            "tools/dist_train.sh, torchrun, srun or mpirun, or leave the flag out"
        )
    if device == "cpu" or not torch.cuda.is_available():
        if launcher == "slurm" and "MASTER_ADDR" not in os.environ:
            command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        if "port" in settings or "MASTER_PORT" not in os.environ:
            os.environ["MASTER_PORT"] = str(settings.get("port", 29500))
        torch.distributed.init_process_group(
            "gloo",
            rank=int(os.environ[rank]),
            world_size=int(os.environ[size]),
            timeout=timedelta(seconds=settings.get("timeout", 1800)),
        )
    else:
        method = multiprocessing.get_start_method(allow_none=True)
        dist.init_dist(launcher, **settings)
        multiprocessing.set_start_method(method, force=True)  # mmengine chose one for the process
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_distributed():
        torch.distributed.destroy_process_group()


def parallelise(model: nn.Module, device: torch.device, config: Config) -> nn.Module:
    """Wrap `model`, which copies the first process's weights to the others."""
    options = {
        "device_ids": None if device.type == "cpu" else [device],
        "find_unused_parameters": config.get("find_unused_parameters", False),
        **(config.get("model_wrapper_cfg") or {}),
    }
    if "MMDistributedDataParallel" not in str(options.pop("type", MMDistributedDataParallel)):
        raise UserError("model_wrapper_cfg can only be an MMDistributedDataParallel")
    model.train()  # frozen stages must be frozen by now, or their gradients are waited for
    return MMDistributedDataParallel(model, **options)


def share_statistics(model: nn.Module) -> None:
    """Give every process the BatchNorm statistics of the first, which are the ones saved."""
    if dist.is_distributed():
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                dist.broadcast(buffer)


def on_main[T](action: Callable[[], T]) -> T:
    """Run `action` in the first process; all of them get its result, or its `UserError`."""
    outcome: list[Any] = [None]
    if dist.is_main_process():
        try:
            outcome = [action()]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def all_reduce_max(value: int) -> int:
    """The largest of the processes' values."""
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, "max")
    return int(tensor)
