import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from swin_mm.ops import dispatch
from swin_mm.ops.resample import adaptive_average, add_upsampled_conv, upsample

sizes = st.tuples(st.integers(1, 20), st.integers(1, 20))
widths = st.sampled_from([5, 64])  # dense products, and the banded kernel


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_with_gradients(ours, stock, inputs):
    derivative = torch.randn_like(stock)
    found, expected = ((y, *torch.autograd.grad(y, inputs, derivative)) for y in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


@given(sizes, sizes, widths, st.booleans())
def test_upsample_equals_interpolate(source, size, channels, align):
    x, base = random(2, channels, *source), random(2, channels, *size)
    stock = base + F.interpolate(x, size, mode="bilinear", align_corners=align)
    assert_same_with_gradients(upsample(x, size, align, base), stock, [x, base])


@given(sizes, sizes, widths, st.booleans())
def test_convolving_first_equals_upsampling_first(source, size, channels, align):
    x, base, weight = random(2, 3, *source), random(2, channels, *size), random(channels, 3, 3, 3)
    large = F.interpolate(x, size, mode="bilinear", align_corners=align)
    stock = base + F.conv2d(large, weight, padding=1)
    assert_same_with_gradients(
        add_upsampled_conv(base.clone(), x, weight, align), stock, [x, base, weight]
    )


@pytest.mark.parametrize(("autocast", "limit"), [(False, 1e-6), (True, 6e-3)])
def test_convolving_first_in_float32_strips(autocast, limit, either_matmul, monkeypatch):
    monkeypatch.setattr("swin_mm.ops.cpu.resample._STRIP_PIXELS", 20)
    x, base, weight = inputs = random(2, 40, 7, 9), random(2, 64, 13, 35), random(64, 40, 3, 3)
    stock = base + F.conv2d(F.interpolate(x, (13, 35), mode="bilinear"), weight, padding=1)
    with torch.autocast("cpu", enabled=autocast):
        ours = add_upsampled_conv(base.float(), x.float(), weight.float(), False)
    grad = torch.randn_like(stock)
    found, expected = ((y, *torch.autograd.grad(y, inputs, grad)) for y in (ours, stock))
    assert all((a - b).norm() < limit * b.norm() for a, b in zip(found, expected, strict=True))


def test_training_may_follow_inference_mode():
    x, base, weight = random(1, 3, 21, 22), random(1, 5, 23, 24), random(5, 3, 3, 3)
    with torch.inference_mode():
        expected = add_upsampled_conv(base, x, weight, False)
    out = add_upsampled_conv(base, x, weight, False)
    out.sum().backward()
    assert torch.equal(out, expected)


def test_only_coarse_wide_levels_convolve_first():
    def choice(channels, side, device="cpu"):
        x = torch.empty(2, channels, side, side, device=device)
        return dispatch.convolves_first(x, (128, 128), channels)

    assert choice(512, 32) and choice(512, 64, "meta")
    assert not choice(512, 64)  # Winograd at the full size is cheaper
    assert not choice(16, 64) and not choice(64, 32, "meta")


@pytest.mark.parametrize("bins", [1, 2, 3, 6, (2, 5)])
def test_traced_pooling_is_right_at_every_size(traced, bins):
    graph = traced(lambda x: adaptive_average(x, bins), torch.randn(1, 2, 12, 12))
    for height in range(1, 15):
        x = torch.randn(1, 2, height, 20 - height)
        torch.testing.assert_close(graph(x), F.adaptive_avg_pool2d(x, bins))
