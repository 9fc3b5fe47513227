import os
from importlib import import_module

import pytest
import torch

from swin_mm.ops import dispatch


@pytest.fixture
def cuda(request, monkeypatch):
    """The GPU, computing float32 in full so that it can be compared with the CPU."""
    if os.environ.get("SIMULATED_CUDA") == "1":
        monkeypatch.syspath_prepend(request.getfixturevalue("shared"))
        with import_module("simulated_cuda").pretend_cuda():
            yield torch.device("cuda")
        return
    if not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("needs a CUDA device")
    torch.set_float32_matmul_precision("highest")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device("cuda")
    torch.set_float32_matmul_precision("highest")  # a test may have changed it


@pytest.fixture
def device(request, monkeypatch):
    """Where the kernels run: on the CPU under TRITON_INTERPRET=1, or else on the GPU."""
    torch.manual_seed(0)
    if os.environ.get("TRITON_INTERPRET") != "1":
        monkeypatch.setenv("SWIN_MM_TRITON", "1")
        return request.getfixturevalue("cuda")

    def uses_triton(x):
        return not dispatch.exporting() and x.dtype in dispatch.TRITON_DTYPES and x.numel() > 0

    monkeypatch.setattr(dispatch, "uses_triton", uses_triton)
    return torch.device("cpu")
