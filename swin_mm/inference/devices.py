"""Where a model runs, and in what precision."""

import torch

from swin_mm.errors import UserError
from swin_mm.ops import dispatch


def choose_device(name: str | None) -> torch.device:
    """The named device; by default a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise UserError(f"there is no device {name!r} here; try --device cpu") from error
    return device


def amp_dtype(device: torch.device, asked: str | None = None) -> torch.dtype | None:
    """The low precision that `device` computes quickly, if any."""
    if device.type == "cpu":
        return torch.bfloat16 if dispatch.has_bfloat16() else None
    if device.type != "cuda":
        return None
    if asked != "float16" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16
