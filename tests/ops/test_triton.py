"""What can be learned about the Triton kernels without a GPU."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from swin_mm.backbones.swin import SwinTransformer
from swin_mm.errors import UserError
from swin_mm.ops import dispatch, triton_attention
from swin_mm.ops.windows import window_layout

triton = pytest.importorskip("triton")
compiler = pytest.importorskip("triton.backends.compiler")
kernels = pytest.importorskip("swin_mm.ops.triton.attention")
not_interpreted = pytest.mark.skipif(bool(kernels.INTERPRETED), reason="TRITON_INTERPRET is set")

SHARED_MEMORY = 99 * 1024  # for a block on consumer cards; an A100 has 163 KiB and an H100 227


@pytest.mark.parametrize("name", ["attention", "ops"])
def test_kernels_in_the_interpreter(name):
    """In a process of its own: Triton reads the variable once, on import."""
    tests = Path(__file__).parents[1] / "cuda" / f"test_{name}.py"
    command = [sys.executable, "-m", "pytest", str(tests), "-q", "-p", "no:cacheprovider"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    passed, skipped = map(int, re.search(r"(\d+) passed, (\d+) skipped", run.stdout).groups())
    assert passed > skipped, run.stdout


@pytest.fixture
def compiling(monkeypatch, tmp_path_factory):
    """compiling(capability): real launches stop after compilation, and list their binaries."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    binaries, run, caches = [], triton.JITFunction.run, {}

    def stop_short(kernel, *args, warmup, **named):
        own = caches.setdefault(kernel.fn, defaultdict(kernel.create_binder))
        monkeypatch.setattr(kernel, "device_caches", own)
        binaries.append(run(kernel, *args, warmup=True, **named))

    def target(capability):
        driver = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: compiler.GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        return binaries

    monkeypatch.setattr(triton.JITFunction, "run", stop_short)
    return target


@pytest.fixture
def compile_for(compiling):
    """The attention's two binaries."""

    def build(capability, dtype, window, depth=32, heads=3, shape=(1, 9, 9), hide_pads=False):
        binaries = compiling(capability)
        with torch.device("meta") as meta:
            layout = window_layout(shape, window, "shuffled", hide_pads=hide_pads, device=meta)
            qkv = torch.empty(shape[0] * shape[1] * shape[2], 3 * heads * depth, dtype=dtype)
            bias = torch.empty(heads, window**2, window**2)
        inputs = qkv, qkv[0], bias, layout.index, layout.groups, 0.2, layout.penalty
        out, log_sums = triton_attention.attention(*inputs)
        kernels.forward(inputs, out, log_sums)
        kernels.backward(inputs, out, log_sums, out)
        return binaries[-2:]

    return build


def spilled_bytes(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@not_interpreted
@pytest.mark.parametrize(
    ("capability", "dtype", "window", "spill_limit"),
    [
        (80, torch.bfloat16, 7, 32),
        (90, torch.bfloat16, 7, 0),
        (80, torch.float16, 12, 256),
        (90, torch.bfloat16, 12, 128),
        (80, torch.float32, 7, 0),
    ],
    ids=str,
)
def test_compiles_within_the_chip(compile_for, tmp_path, capability, dtype, window, spill_limit):
    forward, backward = compile_for(capability, dtype, window)
    assert spilled_bytes(forward, tmp_path) == 0
    assert spilled_bytes(backward, tmp_path) <= spill_limit
    for binary in (forward, backward):
        ptx = binary.asm["ptx"]
        assert binary.metadata.shared <= SHARED_MEMORY
        assert "ld.global.v4" in ptx and "atom." not in ptx
        # Tensor cores would round float32 to TF32.
        assert ("mma.sync" in ptx or "wgmma" in ptx) == (dtype != torch.float32)


@not_interpreted
def test_the_largest_case_fits_a_consumer_card_in_tf32(compile_for, request):
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    largest = triton_attention.MAX_WINDOW, triton_attention.MAX_DEPTH
    for binary in compile_for(86, torch.float32, *largest):
        assert binary.metadata.shared <= SHARED_MEMORY
        assert "tf32" in binary.asm["ptx"]


@not_interpreted
def test_one_binary_serves_every_size_stage_and_mask(compile_for):
    first = compile_for(90, torch.bfloat16, 7)
    # Triton specialises on 1, on multiples of 16, on None and on integers beyond 32 bits.
    for shape in [(1, 1, 1), (1, 7, 7), (16, 28, 28), (2, 200, 304), (4096, 1024, 1024)]:
        for heads, hide_pads in [(1, True), (3, False), (16, True)]:
            again = compile_for(90, torch.bfloat16, 7, 32, heads, shape, hide_pads)
            assert again[0] is first[0] and again[1] is first[1]


@not_interpreted
@pytest.mark.parametrize("capability", [80, 90])
def test_the_other_kernels_compile_once_for_all_sizes(compiling, tmp_path, capability):
    from swin_mm.ops.triton import layer_norm, nms, pixels, roi_align

    binaries = compiling(capability)
    for size in (1, 16, 37):
        x = torch.zeros(size, 96, dtype=torch.bfloat16, requires_grad=True)
        layer_norm.LayerNorm.apply(x, torch.ones(96), torch.ones(96), 1e-5).sum().backward()
        maps = [torch.zeros(1, 256, size, size).to(x).requires_grad_() for _ in range(4)]
        rois, levels, options = torch.zeros(size, 5), torch.zeros(size).long(), ([1] * 4, (7, 7), 0)
        roi_align.RoIAlign.apply(rois, levels, options, *maps).sum().backward()
        nms.first_survivors(torch.zeros(size, 4), 0.5, size)
        taps, labels = (torch.zeros(size, 2).int(), torch.zeros(size, 2)), levels.repeat(1, size, 1)
        pixels.cross_entropy(torch.zeros(1, size, size, size), taps, taps, labels, labels.float())
    assert len(binaries) == 3 * 7 and len(set(map(id, binaries))) == 7
    assert [spilled_bytes(binary, tmp_path) for binary in binaries[:7]] == [0] * 7


def tiny(attention="triton", **options):
    torch.manual_seed(0)
    options = dict(embed_dims=8, depths=[2], num_heads=[1], out_indices=[0]) | options
    return SwinTransformer(attention=attention, **options).eval()


@pytest.mark.parametrize(
    ("options", "dtype", "message"),
    [
        pytest.param({}, torch.float32, "needs an NVIDIA GPU, not 'cpu'", marks=not_interpreted),
        ({}, torch.float64, "not torch.float64"),
        (dict(embed_dims=129), torch.float32, "at most 128 channels a head, not 129"),
        (dict(window_size=17), torch.float32, "window_size of at most 16, not 17"),
    ],
)
def test_refusals(options, dtype, message):
    with pytest.raises(UserError, match=message):
        tiny(**options).to(dtype)(torch.zeros(1, 3, 8, 8, dtype=dtype))


def test_without_triton_only_forcing_it_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(dispatch, "triton_obstacle", dispatch.triton_obstacle.__wrapped__)
    images = torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(tiny("auto")(images), tiny("torch")(images))
    with pytest.raises(UserError, match="pip install triton"):
        tiny()(images)


def test_onnx_export_gets_the_torch_path(onnxruntime):
    images = torch.randn(1, 3, 45, 30)
    program = torch.onnx.export(tiny(), (images,), verbose=False)
    torch.testing.assert_close(program(images)[0], tiny("torch")(images)[0])
