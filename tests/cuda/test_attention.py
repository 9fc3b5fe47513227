"""The Triton attention against the torch path. Without a GPU, tests/ops runs this interpreted."""

import random

import pytest
import torch

from swin_mm.backbones.shuffle import ShuffleTransformer
from swin_mm.backbones.swin import SwinTransformer
from swin_mm.ops.attention import window_attention
from swin_mm.ops.triton_attention import attention, attention_backward
from swin_mm.ops.windows import window_layout

# Errors relative to the largest value, against float64 on the same rounded inputs.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
LAYOUTS = [("regular", False), ("shifted", False), ("regular", True), ("shuffled", True)]
BACKBONES = [SwinTransformer, ShuffleTransformer]


def assert_close(got, expected, tolerance):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert got[name].shape == value.shape, name
        error = (got[name].cpu().double() - value.cpu()).abs().max()
        assert error <= tolerance * value.abs().max() + 1e-6, name


def operands(device, shape, window, heads, depth, dtype=torch.float32):
    """qkv, pad and bias."""
    tokens, width = shape[0] * shape[1] * shape[2], 3 * heads * depth
    parts = torch.randn(tokens, width, dtype=dtype), torch.randn(width, dtype=dtype)
    return [part.to(device) for part in (*parts, torch.randn(heads, window**2, window**2))]


def results(inputs, grad, layout, scale, backend):
    qkv, pad, bias = (part.detach().requires_grad_() for part in inputs)
    out = window_attention(qkv, pad, bias, layout, scale, backend)
    assert out.dtype == qkv.dtype
    out.backward(grad.to(out))
    return dict(out=out, qkv=qkv.grad, pad=pad.grad, bias=bias.grad)


def compare(inputs, shape, window, arrangement, hide_pads, scale=0.2, tolerance=None):
    def run(parts, backend):
        place = parts[0].device
        layout = window_layout(shape, window, arrangement, hide_pads=hide_pads, device=place)
        return results(parts, grad, layout, scale, backend)

    qkv = inputs[0]
    grad = torch.randn(qkv.shape[1] // 3, len(qkv), dtype=qkv.dtype).T  # not contiguous
    expected = run([part.cpu().double() for part in inputs], "torch")
    assert_close(run(inputs, "triton"), expected, tolerance or TOLERANCE[qkv.dtype])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("arrangement", "hide_pads"), LAYOUTS)
@pytest.mark.parametrize("window", [7, 12])
def test_outputs_and_gradients(device, window, arrangement, hide_pads, dtype):
    if device.type == "cuda":
        shape, heads = (2, 131, 90), 3
    else:  # the interpreter is slow, and float32's smaller tiles make it slower
        sides = (9, 11) if dtype == torch.float32 and window == 12 else (window + 2, window - 1)
        shape, heads = (1, *sides), 2 if window == 7 else 1
    inputs = operands(device, shape, window, heads, 32, dtype)
    compare(inputs, shape, window, arrangement, hide_pads)


@pytest.mark.parametrize("seed", range(8))
def test_any_size_window_and_head(device, seed):
    choose = random.Random(seed).choice
    window, depth = choose([1, 2, 3, 4, 5]), [1, 5, 8, 16, 24, 48, 64, 128][seed]
    shape = choose([1, 2]), choose(range(1, 2 * window + 1)), choose(range(1, 2 * window + 1))
    compare(operands(device, shape, window, 2, depth), shape, window, *choose(LAYOUTS))


@pytest.mark.parametrize("window", [2, 6], ids=["one tile", "four tiles"])
def test_a_program_sums_over_its_windows(device, window, monkeypatch):
    monkeypatch.setattr("swin_mm.ops.triton.attention.programs", lambda _: 6)
    shape = 2, 3, 7
    compare(operands(device, shape, window, 2, 8), shape, window, "shifted", False)


@pytest.mark.parametrize(("arrangement", "hide_pads"), [("shifted", False), ("shuffled", True)])
def test_scores_that_outweigh_the_shift_penalty(device, arrangement, hide_pads):
    """Swin's penalty of 100 then lets attention through; Shuffle's pads must stay hidden."""
    shape = 1, 6, 7  # and Shuffle's pads find no visible key in the first tile
    inputs = operands(device, shape, 7, 1, 16)
    compare(inputs, shape, 7, arrangement, hide_pads, scale=30.0, tolerance=1e-3)


def test_no_tokens(device):
    shape = 0, 9, 9
    layout = window_layout(shape, 7, "shifted", hide_pads=False, device=device)
    got = results(operands(device, shape, 7, 2, 8), torch.empty(0, 16), layout, 1.0, "triton")
    assert got["out"].shape == (0, 16) and got["qkv"].shape == (0, 48)
    assert not got["pad"].any() and not got["bias"].any()


def test_tokens_beyond_two_billion_elements(device):
    """One window at the end of a huge map, the rest of which is never touched."""
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 14 << 30:
        pytest.skip("needs 14 GiB of GPU memory")
    qkv, pad, bias = operands(device, (1, 4, 4), 4, 1, 128, torch.float16)
    grad = torch.randn(16, 128).to(qkv)
    layout = window_layout((1, 4, 4), 4, "regular", hide_pads=False, device=device)
    expected = results([qkv, pad, bias], grad, layout, 0.1, "triton")

    start = 2**31 // 384 + 1
    huge, huge_grad = qkv.new_empty(start + 16, 384), qkv.new_empty(start + 16, 128)
    huge[start:], huge_grad[start:] = qkv, grad
    inputs = huge, pad, bias, layout.index + start, None
    out, log_sums = attention(*inputs, 0.1, -100.0)
    grad_qkv, _, _ = attention_backward(huge_grad, *inputs, out, log_sums, 0.1, -100.0)
    assert torch.equal(out[start:], expected["out"])
    assert torch.equal(grad_qkv[start:], expected["qkv"])


def test_operator_registration(device):
    layout = window_layout((1, 3, 2), 2, "shuffled", hide_pads=True, device=device)
    qkv, pad, bias = (part.requires_grad_() for part in operands(device, (1, 3, 2), 2, 1, 8))
    inputs = qkv, pad, bias, layout.index, layout.groups, 0.3, layout.penalty
    assert set(torch.library.opcheck(attention, inputs).values()) == {"SUCCESS"}


def backbones(kind, device, depths=(2, 2), **options):
    """The same random backbone on the torch path and on the kernels."""
    options |= dict(embed_dims=8, depths=depths, num_heads=(1, 2), window_size=3, drop_path_rate=0)
    plain = kind(out_indices=range(len(depths)), attention="torch", **options)
    for name, parameter in plain.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter)
    fused = kind(out_indices=range(len(depths)), attention="triton", **options)
    fused.load_state_dict(plain.state_dict())
    return plain.to(device), fused.to(device)


def step(model, images, call=None):
    """Every output, and the gradient of every parameter as one vector."""
    maps = (model if call is None else call)(images)
    generator = torch.Generator().manual_seed(0)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in maps)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return dict(enumerate(maps), gradients=torch.cat([part.flatten() for part in gradients]))


@pytest.mark.parametrize("kind", BACKBONES)
def test_backbone_with_checkpointing(device, kind):
    plain, fused = backbones(kind, device, with_cp=True)
    images = torch.randn(1, 3, 18, 15, device=device)
    assert_close(step(fused, images), step(plain, images), 1e-4)


@pytest.mark.parametrize("kind", BACKBONES)
def test_backbone_under_autocast(device, kind):
    plain, fused = backbones(kind, device, depths=(2,), position_bias=kind is SwinTransformer)
    images = torch.randn(1, 3, 18, 15, device=device)
    mixed = torch.autocast(device.type, torch.float16)(fused.forward)
    assert_close(step(fused, images, mixed), step(plain, images), 3e-2)


@pytest.mark.parametrize("kind", BACKBONES)
def test_backbone_compiles_whole(device, kind):
    plain, fused = backbones(kind, device, depths=(2,))
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(fused, fullgraph=True, backend=backend)
    images = torch.randn(1, 3, 18, 15, device=device)
    assert_close(step(fused, images, compiled), step(plain, images), 1e-4)


@pytest.mark.parametrize("kind", BACKBONES)
def test_backbone_exports(device, kind):
    plain, fused = (model.eval() for model in backbones(kind, device, depths=(2,)))
    example, images = torch.randn(2, 1, 3, 18, 15, device=device)
    program = torch.export.export(fused, (example,))
    calls = [node.target for node in program.graph.nodes]
    assert calls.count(torch.ops.swin_mm.window_attention.default) == 2
    assert_close(dict(enumerate(program.module()(images))), dict(enumerate(plain(images))), 1e-4)


@pytest.mark.parametrize("kind", BACKBONES)
def test_new_sizes_neither_recompile_nor_synchronise(cuda, kind, monkeypatch):
    import triton

    model = kind(depths=(2, 2, 2, 2)).to(cuda)

    def train(batch, height, width):
        with torch.autocast("cuda", torch.bfloat16):
            maps = model(torch.randn(batch, 3, height, width, device=cuda))
        sum(x.float().square().mean() for x in maps).backward()

    train(2, 224, 224)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for shape in [(1, 64, 64), (2, 250, 333), (3, 448, 224), (16, 97, 61)]:
            train(*shape)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_tf32_when_torch_allows_it(cuda):
    torch.set_float32_matmul_precision("high")
    shape = 2, 30, 45
    compare(operands(cuda, shape, 7, 3, 32), shape, 7, "shifted", False, tolerance=1e-2)


def test_gradients_repeat_exactly(cuda):
    shape = 2, 200, 304
    layout = window_layout(shape, 7, "shifted", hide_pads=False, device=cuda)
    inputs, grad = operands(cuda, shape, 7, 3, 32, torch.bfloat16), torch.randn(2 * 200 * 304, 96)
    first, second = (results(inputs, grad, layout, 0.2, "triton") for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
