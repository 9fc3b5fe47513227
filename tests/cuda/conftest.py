import os

import pytest
import torch

from swin_mm.ops import dispatch


@pytest.fixture
def cuda():
    """The GPU, computing float32 in full so that it can be compared with the CPU."""
    if not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("needs a CUDA device")
    torch.set_float32_matmul_precision("highest")
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        yield torch.device("cuda")
    torch.set_float32_matmul_precision("highest")  # a test may have changed it


@pytest.fixture
def device(request, monkeypatch):
    """Where the kernels run: on the CPU under TRITON_INTERPRET=1, or else on the GPU."""
    torch.manual_seed(0)
    if os.environ.get("TRITON_INTERPRET") != "1":
        return request.getfixturevalue("cuda")

    def uses_triton(x):
        return not dispatch.exporting() and x.dtype in dispatch.TRITON_DTYPES and x.numel() > 0

    monkeypatch.setattr(dispatch, "uses_triton", uses_triton)
    return torch.device("cpu")
