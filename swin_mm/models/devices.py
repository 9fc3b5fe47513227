"""Where a model runs, and in what precision."""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext

import torch

from swin_mm.errors import UserError
from swin_mm.log import warn
from swin_mm.ops import dispatch


def choose_device(name: str | None) -> torch.device:
    """The named device; by default a GPU if there is one."""
    if not name:
        name = "cuda" if torch.cuda.is_available() else "cpu"
        is_hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if name == "cpu" and shutil.which("nvidia-smi") and not is_hidden:
            warn(f"running on the CPU, as torch cannot use the GPU here: {_fault_of('cuda')}")
    if fault := _fault_of(name):
        raise UserError(f"cannot use the device {name!r}: {fault}. Try --device cpu")
    return torch.device(name)


def _fault_of(name: str) -> str | None:
    if name.startswith("cuda") and not torch.backends.cuda.is_built():
        return "this torch was built without CUDA; pytorch.org has the builds with it"
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


def amp_dtype(device: torch.device, asked: str | None = None) -> torch.dtype | None:
    """The low precision that `device` computes quickly, if any."""
    if device.type == "cpu":
        return torch.bfloat16 if dispatch.has_bfloat16() else None
    if device.type != "cuda":
        return None
    if asked != "float16" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    return torch.autocast(device.type, dtype) if dtype else nullcontext()
