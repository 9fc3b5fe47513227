import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from swin_mm.ops import dispatch, sparse

sides = st.integers(1, 140)


@given(sides, sides, st.integers(1, 8), st.floats(0, 1), st.booleans(), st.booleans())
@example(1, 1, 1, 1, True, False)
@example(17, 128, 4, 1, False, True)
@example(17, 65, 5, 0, True, False)
def test_equals_the_dense_product(rows, inner, blocks, density, transposed, add):
    a = torch.randn(rows, inner) * (torch.rand(rows, inner) < density)
    a = a.T.contiguous().T if transposed else a
    b, before = torch.randn(inner, 32 * blocks), torch.randn(rows + 2, 32 * blocks)
    out = before.clone()
    sparse.multiply(a, b, out[1:-1], add)
    expected = before.double()
    expected[1:-1] = a.double() @ b.double() + add * before[1:-1]
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_nan_is_no_zero_and_stays_in_its_row(transposed):
    a = torch.zeros(70, 5).T if transposed else torch.zeros(5, 70)
    a[3, 63] = torch.nan
    out = torch.full((5, 96), torch.nan)
    sparse.multiply(a, torch.ones(70, 96), out, False)
    assert out[3].isnan().all() and not out[[0, 1, 2, 4]].any()


def test_only_matrices_with_many_zeros_take_it():
    x = torch.randn(1000, 384)
    assert dispatch.skips_zeros(x.relu()) and dispatch.skips_zeros(x.relu().T)
    assert not dispatch.skips_zeros((x + 1).relu())
