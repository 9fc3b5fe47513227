import copy
import pickle
import sys
import threading
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmcv.cnn import ConvModule
from torch import nn

from swin_mm.ops import dispatch
from swin_mm.ops.conv import Conv2d, accelerate, conv3x3, transpose_weights
from swin_mm.ops.cpu import host, winograd


def error(ours, stock):
    return ((ours - stock).abs().max() / stock.abs().max()).item()


def with_gradients(function, *inputs):
    out = function(*inputs)
    derivative = torch.randn(out.shape, dtype=out.dtype, generator=torch.Generator().manual_seed(1))
    return out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], derivative)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def two_threads(threads):
    threads(2)


@given(
    side=st.integers(2, 7),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 17), st.integers(1, 17)),
    channels=st.sampled_from([(64, 64), (64, 128), (128, 64)]),
    relu=st.booleans(),
    needed=st.tuples(st.booleans(), st.booleans()),
    strip=st.sampled_from([4, 320]),
)
def test_winograd_equals_direct_convolution(side, shape, channels, relu, needed, strip):
    x = torch.randn(shape[0], channels[0], *shape[1:]).double().requires_grad_(needed[0])
    weight = torch.randn(channels[1], channels[0], 3, 3).double().requires_grad_(needed[1])
    inputs = x, weight, torch.randn(channels[1]).double().requires_grad_()
    activate = F.relu if relu else torch.clone
    expected = with_gradients(lambda *args: activate(F.conv2d(*args, padding=1)), *inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "strip_tiles", lambda *_: strip)
        found = with_gradients(lambda *args: winograd.convolve(*args, side, relu), *inputs)
    assert max(map(error, found, expected, strict=True)) < 1e-12


@pytest.mark.parametrize(
    ("shape", "side", "limit"),
    [((2, 256, 47, 53), 6, 3e-5), ((64, 256, 7, 7), 7, 6e-5), ((16, 256, 14, 14), 7, 6e-5)],
)
def test_float32_rounding_of_the_largest_tiles(shape, side, limit):
    x = torch.randn(shape).relu().requires_grad_()
    weight = torch.randn(256, 256, 3, 3, requires_grad=True)
    assert dispatch.winograd_tile(x, 256) == side
    found = with_gradients(lambda *args: winograd.convolve(*args, None, side, False), x, weight)
    expected = with_gradients(lambda *args: F.conv2d(*args, padding=1), x, weight)
    assert max(map(error, found, expected, strict=True)) < limit


def test_torch_keeps_what_winograd_would_lose():
    large = torch.empty(1, 256, 64, 64)
    assert dispatch.winograd_tile(large, 256)
    for x in (large[..., :4, :4], large[:, :48], large[:0], large.bfloat16(), large.to("meta")):
        assert not dispatch.winograd_tile(x, 256)


@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [((2, 128, 47, 53), 3, 1), ((2, 64, 3, 2), 3, 1), ((2, 70, 9, 5), 1, 1), ((2, 3, 8, 12), 4, 4)],
    ids=["Winograd", "small", "1x1", "patches"],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_layers_round_only_their_operands(shape, kernel, stride, autocast, either_matmul):
    stock = nn.Conv2d(shape[1], 128, kernel, stride, padding=int(kernel == 3))
    ours, x = accelerate(copy.deepcopy(stock)), torch.randn(shape, requires_grad=True)
    forward = torch.autocast("cpu", enabled=autocast)(lambda x, *_: ours(x))
    found = with_gradients(forward, x, ours.weight)
    expected = with_gradients(lambda x, *_: stock(x), x, stock.weight)
    assert found[0].dtype == torch.float32
    for value, exact in zip(found, expected, strict=True):
        low, high = (1e-3, 1.5e-2) if autocast else (0, 1e-5)
        assert low <= (value - exact).norm() / exact.norm() < high
    transpose_weights(ours)
    assert ours.weight.equal(stock.weight) and error(ours(x), expected[0]) < 3e-5


def test_without_fast_bfloat16_autocast_changes_no_winograd_layer(monkeypatch):
    monkeypatch.setattr(dispatch, "has_bfloat16", lambda: False)
    layer, x = Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 40, 40)
    assert torch.autocast("cpu")(layer)(x).equal(layer(x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"padding": 0},
    ],
)
def test_any_layer_keeps_its_result(options):
    stock = nn.Conv2d(64, 128, 3, **{"padding": 1, **options})
    ours, x = accelerate(copy.deepcopy(stock)), torch.randn(1, 64, 33, 40)
    assert type(ours) is Conv2d
    assert error(ours(x), stock(x)) < 3e-5
    assert error(ours(x[0]), stock(x[0])) < 3e-5


def test_no_rois_give_zero_gradients():
    block = accelerate(ConvModule(64, 64, 3, padding=1))
    out = block(torch.empty(0, 64, 7, 7))
    out.sum().backward()
    assert out.shape == (0, 64, 7, 7)
    assert not block.conv.weight.grad.any()


def test_wrong_shapes_get_torchs_message():
    with pytest.raises(RuntimeError, match="expected bias"):
        conv3x3(torch.randn(1, 64, 32, 32), torch.randn(64, 64, 3, 3), torch.randn(8))
    with pytest.raises(RuntimeError, match="expected input"):
        Conv2d(64, 64, 3, padding=1)(torch.randn(1, 128, 32, 32))


def test_a_trace_holds_a_plain_convolution(traced):
    layer = Conv2d(64, 64, 3, padding=1)
    graph, x = traced(layer, torch.randn(1, 64, 32, 32)), torch.randn(1, 64, 20, 45)
    assert "aten.conv2d" in str(graph.graph)
    assert error(graph(x), layer(x)) < 3e-5


def blocks(**options):
    stock = ConvModule(64, 64, **{"kernel_size": 3, "padding": 1, **options})
    for name, value in stock.state_dict().items():
        if name != "conv.weight" and value.is_floating_point():
            value.uniform_(0.5, 1.5)
    return accelerate(copy.deepcopy(stock)), stock


BN = {"type": "BN"}


@pytest.mark.filterwarnings("ignore:Unnecessary conv bias")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"act_cfg": None},
        {"norm_cfg": BN},
        {"norm_cfg": BN, "bias": True, "act_cfg": {"type": "GELU"}},
        {"norm_cfg": BN | {"affine": False}, "kernel_size": 1, "padding": 0},
        {"norm_cfg": BN | {"track_running_stats": False}},
        {"norm_cfg": {"type": "GN", "num_groups": 4}},
        {"norm_cfg": BN, "order": ("norm", "conv", "act")},
        {"norm_cfg": BN, "padding_mode": "reflect"},
        {"norm_cfg": BN, "with_spectral_norm": True},
    ],
)
def test_fused_blocks_equal_mmcvs(options, training):
    def run(block, x):
        block.double().train(training)
        with torch.no_grad():
            frozen = block(x), block(x[..., :3, :3]), block(x, activate=False)
        weights = [p for name, p in block.named_parameters() if name != "conv.bias"]
        found = with_gradients(lambda x, *_: block(x), x, *weights)
        return *frozen, *found, *(b for b in block.buffers() if b.dim())

    torch.manual_seed(0)
    x = torch.randn(2, 64, 19, 22).double().requires_grad_()
    ours, stock = blocks(**options)
    assert max(map(error, run(ours, x), run(stock, x), strict=True)) < 1e-11


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", [{"type": "ReLU"}, {"type": "GELU"}, None], ids=str)
@pytest.mark.parametrize("norm", [BN, {"type": "GN", "num_groups": 8}], ids=str)
def test_the_float32_norm_kernels_equal_mmcvs(norm, activation, training):
    def run(block, x):
        with torch.no_grad():
            frozen = block.train(training)(x), block(x[..., :2, :1]), block(x + 30)
        found = with_gradients(lambda x, *_: block(x), x, *block.parameters())
        return *frozen, *found, *(b for b in block.buffers() if b.dim())

    x = torch.randn(2, 64, 25, 22, requires_grad=True)
    ours, stock = blocks(norm_cfg=norm, act_cfg=activation, kernel_size=1, padding=0)
    assert max(map(error, run(ours, x), run(stock, x), strict=True)) < 1e-4


def test_weights_never_go_stale():
    ours, stock = (block.eval() for block in blocks(norm_cfg=BN))
    x = torch.randn(1, 64, 32, 32)

    def step(block):
        for parameter in block.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.AdamW(block.parameters(), lr=0.01, fused=True).step()

    other = blocks(norm_cfg=BN)[1].state_dict()
    edits = [
        step,
        lambda block: block.conv.weight.data.neg_(),
        lambda block: block.bn.running_var.data.mul_(3),
        lambda block: block.load_state_dict(other),
    ]
    with torch.no_grad():
        for edit in edits:
            before = ours(x)
            edit(ours), edit(stock)
            assert error(ours(x), stock(x)) < 3e-5 < error(before, stock(x))


def test_hooks_see_each_layer():
    ours, stock = (block.eval() for block in blocks(norm_cfg=BN))
    x, seen = torch.randn(1, 64, 32, 32), []
    ours.conv.register_forward_hook(lambda _, __, out: seen.append(out))
    with torch.no_grad():
        ours(x)
    assert error(seen[0], stock.conv(x)) < 3e-5


def test_blocks_survive_copying():
    block, x = blocks(norm_cfg=BN)[0].eval(), torch.randn(1, 64, 32, 32)
    for clone in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert type(clone) is type(block) and isinstance(clone, ConvModule)
        assert torch.equal(clone(x), block(x))


def test_threads_give_the_same_values_on_every_call(two_threads):
    layers = [Conv2d(64, 64, 3, padding=1) for _ in range(2)]
    x, results = torch.randn(1, 64, 50, 60), {}

    def work(layer):
        results[layer] = [layer(x) for _ in range(3)]

    callers = [threading.Thread(target=work, args=[layer]) for layer in layers]
    [caller.start() for caller in callers]
    [caller.join() for caller in callers]
    for layer in layers:
        assert error(results[layer][0], F.conv2d(x, layer.weight, layer.bias, padding=1)) < 3e-5
        assert all(torch.equal(out, results[layer][0]) for out in results[layer])


def test_parallel_for_covers_the_range_and_raises_a_workers_error(two_threads):
    seen = []
    host.parallel_for(lambda start, stop: seen.extend(range(start, stop)), 7)
    assert sorted(seen) == list(range(7))
    with pytest.raises(ZeroDivisionError):
        host.parallel_for(lambda _, stop: 1 / (stop - 7), 7)


def test_forked_data_workers_can_convolve(two_threads):
    layer, x = Conv2d(64, 64, 3, padding=1).requires_grad_(False), torch.randn(1, 64, 32, 32)
    expected = layer(x)
    loader = torch.utils.data.DataLoader(
        [x], None, collate_fn=layer, num_workers=1, timeout=60, multiprocessing_context="fork"
    )
    assert error(next(iter(loader)), expected) < 1e-5


def test_without_openmp_a_pool_gives_the_same_values(threads, monkeypatch):
    x, weight = torch.randn(2, 64, 40, 40), torch.randn(64, 64, 3, 3)
    threads(4)
    expected = conv3x3(x, weight)
    monkeypatch.setattr(host, "_openmp_launcher", lambda: None)
    assert dispatch.winograd_tile(x, 64) and conv3x3(x, weight).equal(expected)
    barrier = threading.Barrier(2, timeout=20)
    host.parallel_for(lambda *_: barrier.wait(), 2)  # two parts run at once


def test_an_empty_cache_file_is_compiled_again(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from swin_mm.ops.cpu.simd import kernel\n@kernel\ndef twice(x): return 2 * x"
    )
    for damaged in ("nothing", "*.nbc", "*.nbi"):
        files = list(tmp_path.rglob(damaged))
        assert files or damaged == "nothing"
        for file in files:
            file.write_bytes(b"")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            patch.delitem(sys.modules, "mine", raising=False)
            assert import_module("mine").twice(4) == 8


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_wide_layer_of_any_width_takes_winograd(has_bias, monkeypatch):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *args: calls.append(1) or convolve(*args))
    shapes = [(1, 64, 48, 48), (180, 64, 3, 3), (180,)][: 2 + has_bias]
    inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    expected = with_gradients(lambda *args: F.conv2d(*args, padding=1), *inputs)
    assert max(map(error, with_gradients(conv3x3, *inputs), expected, strict=True)) < 1e-12
    assert calls
