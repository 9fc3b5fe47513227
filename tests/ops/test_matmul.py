"""Our matmul kernel and torch's path behind the same call, against float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from swin_mm.ops import dispatch
from swin_mm.ops.cpu import host
from swin_mm.ops.cpu.matmul import linear, matmul, transposed

pytestmark = pytest.mark.usefixtures("either_matmul")
sides = st.integers(1, 70) | st.sampled_from([96, 385, 800])
flags = st.booleans()


def fenced(shape, transposed=False):
    """Random values inside a frame of NaNs, and the frame."""
    rows, columns = shape[:0:-1] if transposed else shape[1:]
    frame = torch.full((shape[0], rows + 2, columns + 35), torch.nan)
    inner = frame[:, 1:-1, 2:-33].normal_()
    return inner.mT if transposed else inner, frame


@given(st.integers(1, 3), sides, sides, sides, st.tuples(flags, flags, flags), st.integers(0, 15))
@example(1, 49, 1100, 770, (False, True, False), 15)
@example(1, 1, 1, 1, (True, True, True), 0)
def test_equals_the_exact_matmul_and_touches_nothing_else(batch, m, n, k, transposes, options):
    torch.manual_seed(0)
    rounds, add, relu, biased = (bool(options >> bit & 1) for bit in range(4))
    shapes = (batch, m, k), (batch, k, n), (batch, m, n)
    (a, _), (b, _), (out, frame) = map(fenced, shapes, transposes, strict=True)
    if rounds:  # a hair off a bfloat16, to either side: truncation would give another
        a.copy_(a.bfloat16().float() * 0.999), b.copy_(b.bfloat16().float() * 1.001)
    bias = torch.randn(n) * biased
    left, right = ((x.bfloat16() if rounds else x).double() for x in (a, b))
    expected = left @ right + bias + add * out
    matmul(a, b, out, rounds, bias=bias if biased else None, add=add, relu=relu)
    coarse = rounds and not (dispatch.own_matmul(a) and (not transposes[2] or not biased))
    error = (out - (expected.relu() if relu else expected)).abs().max()
    assert error < (3e-2 if coarse else 1e-5) * k**0.5  # torch rounds the result too
    assert frame.isfinite().sum() == out.numel()


@pytest.mark.parametrize("rounds", [False, True])
def test_a_nan_or_an_infinity_stays_in_its_row(rounds):
    a = torch.ones(9, 40)
    a[3, 39], a[5, 0] = torch.nan, torch.inf
    out = matmul(a, torch.ones(40, 7), torch.empty(9, 7), rounds, relu=True)
    expected = torch.tensor([40, 40, 40, torch.nan, 40, torch.inf, 40, 40, 40])
    torch.testing.assert_close(out, expected[:, None].expand(9, 7), equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 700, 90), (1, 5, 9000), (3, 200, 200), (50, 30, 70)])
def test_threads_share_the_work_without_gaps(shape, threads):
    (batch, m, n), results = shape, []
    a, b = torch.randn(batch, m, 400), torch.randn(batch, 400, n)
    for count in (1, 2, 6):
        threads(count)
        results.append(matmul(a, b, torch.full(shape, torch.nan)))
        torch.testing.assert_close(results[-1], a @ b, rtol=0, atol=2e-4)
    assert results[0].equal(results[2]) or not dispatch.own_matmul(a)


def test_shapes_that_do_not_fit_are_refused():
    for shapes in [(2, 3), (4, 5), (2, 5)], [(2, 3), (3, 5), (2, 4)], [(2, 2, 2, 2)] * 3:
        with pytest.raises(RuntimeError, match="cannot multiply"):
            matmul(*map(torch.zeros, shapes))


@given(st.tuples(sides, sides, st.integers(0, 9)), flags, flags, flags)
def test_linear_has_torchs_values_and_gradients(sizes, relu, per_image, autocast):
    torch.manual_seed(0)
    inputs, outputs, rows = sizes
    x, weight = torch.randn(2, rows, 3, inputs), torch.randn((2,) * per_image + (outputs, inputs))
    leaves = [each.requires_grad_() for each in (x, weight, torch.randn(outputs))]
    with torch.autocast("cpu", enabled=autocast):
        found = linear(*leaves, relu)
    assert found.dtype == torch.float32
    images = zip(x.double(), weight.double().expand(2, -1, -1), strict=True)
    expected = torch.stack([F.linear(*image, leaves[2].double()) for image in images])
    expected, grad = expected * (found > 0) if relu else expected, torch.randn(found.shape)
    for ours, exact in zip(
        *((y, *torch.autograd.grad(y, leaves, grad)) for y in (found, expected)), strict=True
    ):
        assert (ours - exact).norm() <= (1e-2 if autocast else 1e-5) * (1 + exact.norm())


@given(st.integers(1, 3), sides, sides, flags)
def test_transposed_and_its_gradient(batch, rows, columns, already):
    x = fenced((batch, rows, columns), already)[0].requires_grad_()
    out, grad = transposed(x), torch.randn(batch, columns, rows)
    assert out.is_contiguous() and out.equal(x.mT)
    assert torch.autograd.grad(out, x, grad)[0].equal(grad.mT)


def test_memory_is_recycled_only_once_nothing_refers_to_it(monkeypatch):
    monkeypatch.setattr(host, "_spare", {})
    like, shape = torch.zeros(()), (1, 64, 128, 128)
    with host.recycling():
        first = host.empty(shape, like, channels_last=True)
        address, view = first.data_ptr(), first[0, 1].numpy()
        del first
        second = host.empty(shape, like)
        assert second.data_ptr() != address and not host._spare
        del view
        assert len(host._spare) == 1 and host.empty(shape, like).data_ptr() == address
        monkeypatch.setattr(host, "_SPARE_BYTES", 5 << 20)
        del second
        assert len(host._spare) == 1
