"""Values that stay in float32 under autocast."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """Half precision as float32, since it cannot tell pixel 1029 from 1032."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
