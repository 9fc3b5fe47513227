import os

import pytest
import torch


@pytest.fixture
def cuda():
    """The GPU, computing float32 in full so that it can be compared with the CPU."""
    if not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("needs a CUDA device")
    torch.set_float32_matmul_precision("highest")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device("cuda")
    torch.set_float32_matmul_precision("highest")  # a test may have changed it


@pytest.fixture
def device(request):
    """Where the kernels run: on the CPU under TRITON_INTERPRET=1, or else on the GPU."""
    torch.manual_seed(0)
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    return request.getfixturevalue("cuda")
