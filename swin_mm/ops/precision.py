"""The types that values take under autocast."""

from typing import Any

import torch
from torch import Tensor


def upcast(x: Tensor) -> Tensor:
    """Half precision as float32, since it cannot tell pixel 1029 from 1032."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which a linear layer would read `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def constant(values: Any, like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, without waiting for a GPU to finish its queue."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)
