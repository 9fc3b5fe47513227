"""The CPU kernels that `attention='auto'` picks, against torch's operators in float64."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mmdet.models.backbones import SwinTransformer as StockSwin
from torch.nn.utils import prune

from swin_mm import ShuffleTransformer, SwinTransformer
from swin_mm.ops import dispatch
from swin_mm.ops.cpu import branches, token_kernels

SMALL = dict(embed_dims=32, depths=(2, 2), num_heads=(1, 2), out_indices=(0, 1), drop_path_rate=0)
both = pytest.mark.parametrize("backbone", [SwinTransformer, ShuffleTransformer])


def step(model, shape, seed=0):
    """Outputs, gradients and running statistics of one seeded training step."""
    torch.manual_seed(seed)
    images = torch.randn(shape).to(next(model.parameters()).dtype).requires_grad_()
    maps = model(images)
    sum((level * torch.randn(level.shape)).sum() for level in maps).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {
        **dict(enumerate(maps)),
        "images": images.grad,
        **gradients,
        **dict(model.named_buffers()),
    }


def nodes(tensor):
    seen, todo = set(), [tensor.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]


def near_a_kink(model, shape, seed):
    """Whether an input of ReLU6 is so close to 0 or 6 that rounding would pick its gradient."""
    relu6, close_calls = F.relu6, []

    def watched(x, **options):
        close_calls.append((((x - 3).abs() - 3).abs() < 1e-5).any())
        return relu6(x, **options)

    torch.manual_seed(seed)
    with mock.patch.object(F, "relu6", watched), torch.no_grad():
        copy.deepcopy(model)(torch.randn(shape).double())
    return any(close_calls)


@pytest.fixture(scope="module")
def compare(scramble):
    def run(backbone, shape, seed=0, **options):
        ours = scramble(backbone(**SMALL | options))
        plain = scramble(backbone(**SMALL | options, attention="torch")).double()
        while near_a_kink(plain, shape, seed):
            seed += 10
        got, expected = step(ours, shape, seed), step(plain, shape, seed)
        assert got.keys() == expected.keys()
        for name, value in expected.items():
            # A bias before a BatchNorm has no gradient, so it gets rounding's.
            scale = value.abs().max() if value.abs().max() > 1e-9 else 10
            assert (got[name] - value).abs().max() <= 1e-4 * scale, name
        return got

    return run


@both
@settings(max_examples=6, phases=["explicit", "generate"])
@given(st.integers(20, 90), st.integers(20, 40), st.sampled_from([3, 7, 11]))
@example(56, 28, 7)
@example(71, 28, 3)
@example(86, 90, 7)
def test_outputs_gradients_and_statistics(compare, backbone, height, width, window):
    got = compare(backbone, (2, 3, height, width), window_size=window)
    assert nodes(got[1]).count("_BranchBackward") == 8


@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        (SwinTransformer, dict(window_size=12)),
        (SwinTransformer, dict(window_size=8, qkv_bias=False, qk_scale=2, position_bias=False)),
        (SwinTransformer, dict(mlp_ratio=1, with_cp=True, drop_path_rate=0.5, frozen_stages=1)),
        (SwinTransformer, dict(mlp_ratio=1.5)),
        (ShuffleTransformer, dict(with_cp=True, drop_path_rate=0.5)),
        (ShuffleTransformer, dict(norm_eval=True, neighbour_norm=False)),
        (ShuffleTransformer, dict(frozen_stages=1, neighbour_window=False)),
        (ShuffleTransformer, dict(norm_cfg=dict(type="BN", requires_grad=False, momentum=0.7))),
        (ShuffleTransformer, dict(norm_cfg=dict(type="BN", momentum=None))),
        (ShuffleTransformer, dict(norm_cfg=dict(type="BN", affine=False))),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_options(compare, backbone, options):
    compare(backbone, (2, 3, 61, 37), **options)


@both
def test_one_pixel(compare, backbone, either_matmul):
    compare(backbone, (1, 3, 1, 1))


@both
@pytest.mark.parametrize("seed", range(3))
def test_strips_with_some_or_all_images_dropped(
    compare, monkeypatch, backbone, seed, either_matmul
):
    monkeypatch.setattr(dispatch, "_STRIP", 1)
    monkeypatch.setattr(branches, "_MIN_ROWS", 30)
    compare(backbone, (3, 3, 45, 38), seed, drop_path_rate=0.7)


@both
def test_inference_follows_changed_weights(scramble, close, backbone):
    ours, plain = (backbone(**SMALL, attention=name).eval() for name in ("auto", "torch"))
    images = torch.randn(2, 3, 50, 90)
    for seed in range(2):
        with torch.inference_mode():
            close(*(scramble(model, seed)(images)[1] for model in (ours, plain)))


@both
def test_pruned_layers_are_called_not_bypassed(scramble, close, backbone):
    pruned = scramble(backbone(**SMALL))
    zeroed, images = copy.deepcopy(pruned), torch.randn(2, 3, 30, 30)
    for layer, twin in zip(pruned.modules(), zeroed.modules(), strict=True):
        if isinstance(getattr(layer, "weight", None), torch.Tensor):
            prune.random_unstructured(layer, "weight", 0.2)
            layer.weight_orig.data *= 0.5  # only the hook carries this into `weight`
            twin.weight.data *= 0.5 * layer.weight_mask
    close(pruned(images)[1], zeroed(images)[1])


@both
def test_threads_change_nothing(scramble, backbone):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3, 3):
            torch.set_num_threads(count)
            results.append(step(scramble(backbone(**SMALL)), (2, 3, 90, 50)))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1], results[2], rtol=0, atol=0)
    torch.testing.assert_close(results[0], results[1], rtol=1e-3, atol=2e-3)


@both
@pytest.mark.parametrize("threads", [2, 5])
def test_each_thread_on_strips_of_its_own(compare, scramble, close, monkeypatch, backbone, threads):
    monkeypatch.setattr(dispatch, "_OWN_ROWS", 8)
    monkeypatch.setattr(dispatch, "_STRIP", 1)
    monkeypatch.setattr(branches, "_MIN_ROWS", 90)
    before, images = torch.get_num_threads(), torch.randn(1, 3, 50, 90)
    try:
        torch.set_num_threads(threads)
        assert dispatch.strip_threads(100) == threads
        first, second = (compare(backbone, (3, 3, 45, 38), drop_path_rate=0.5) for _ in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        with torch.inference_mode():
            models = (scramble(backbone(**SMALL, attention=name)) for name in ("auto", "torch"))
            close(*(model.eval()(images)[1] for model in models))
    finally:
        torch.set_num_threads(before)


@both
def test_a_nan_stays_in_its_image(backbone):
    images = torch.randn(2, 3, 40, 40)
    images[0, 0, 0, 0] = torch.nan
    first, second = backbone(**SMALL).eval()(images)[1]
    assert first.isnan().any() and second.isfinite().all()


@both
def test_autocast_keeps_the_kernels_and_compile_does_not(scramble, close, backbone, either_matmul):
    model, images = scramble(backbone(**SMALL)), torch.randn(2, 3, 40, 33)
    expected = model(images)[1]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(images)[1]
    assert rounded.dtype == torch.float32 and nodes(rounded).count("_BranchBackward") == 8
    assert 1e-4 < (rounded - expected).norm() / expected.norm() < 0.03
    grad, weights = torch.randn_like(expected), [p for p in model.parameters() if p.dim() > 1]
    found, exact = (
        torch.cat([g.flatten() for g in torch.autograd.grad(y, weights, grad)])
        for y in (rounded, expected)
    )
    assert 1e-4 < (found - exact).norm() / exact.norm() < 0.2
    close(torch.compile(model, backend="eager", fullgraph=True)(images)[1], expected)


@both
def test_a_trace_holds_at_other_sizes(traced, scramble, close, backbone):
    model = scramble(backbone(**SMALL)).eval()
    with torch.no_grad():
        graph = traced(model, torch.randn(1, 3, 112, 140))
        images = torch.randn(1, 3, 35, 101)
        close(graph(images)[1], model(images)[1])


@pytest.mark.parametrize("function", [F.gelu, F.relu6])
def test_activations_and_their_slopes(function):
    x = torch.cat([torch.linspace(-9, 9, 4090), torch.tensor([-1e15, -100, 0, 6, 100, 1e15])])[None]
    value, slope, sums = torch.empty_like(x), torch.ones_like(x), torch.zeros(32, 4096)
    x_, bias, out, grad, sums = (t.numpy() for t in (x, torch.zeros(4096), value, slope, sums))
    gelu = function is F.gelu
    token_kernels.activate_backward(0, token_kernels.PARTS, x_, bias, out, gelu, grad, sums)
    exact = x.double().requires_grad_()
    function(exact).sum().backward()
    torch.testing.assert_close(value.double(), function(exact), rtol=2e-7, atol=1e-6)
    torch.testing.assert_close(slope.double(), exact.grad, rtol=0, atol=1e-6)


@pytest.mark.parametrize("attention", ["auto", "torch"])
def test_training_keeps_at_most_six_tenths_of_mmdets_activations(attention):
    def kept(model):
        sizes, weights = {}, {p.data_ptr() for p in model.parameters()}

        def note(tensor):
            if (storage := tensor.untyped_storage()).data_ptr() not in weights:
                sizes[storage.data_ptr()] = storage.nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(torch.randn(1, 3, 224, 224))
        return sum(sizes.values())

    assert kept(SwinTransformer(**SMALL, attention=attention)) <= 0.6 * kept(StockSwin(**SMALL))
