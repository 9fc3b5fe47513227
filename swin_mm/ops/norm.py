"""BatchNorm that also takes a single value per channel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def batch_norm(norm: Any, x: Tensor) -> Tensor:
    """`norm(x)`; one image's 1×1 map has no variance, so it takes the stored statistics."""
    if not norm.training or x.numel() > x.shape[1]:
        return norm(x)
    synchronised = isinstance(norm, nn.SyncBatchNorm) and torch.distributed.is_initialized()
    if synchronised and torch.distributed.get_world_size(norm.process_group) > 1:
        return norm(x)  # the other processes bring more values, and wait for ours
    return F.batch_norm(
        x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
    )
