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
    # Copied, because a later batch may update them before this one's backward pass.
    mean, variance = norm.running_mean.clone(), norm.running_var.clone()
    return F.batch_norm(x, mean, variance, norm.weight, norm.bias, eps=norm.eps)
