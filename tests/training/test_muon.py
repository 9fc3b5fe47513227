import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_mm.engine.muon import MuonAdamW, orthogonalised


def by_svd(matrix):
    """Newton-Schulz's rounds act on each singular value by itself."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values) @ right


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.sampled_from([1e-8, 1, 1e6]))
def test_the_gram_form_equals_the_rounds_on_singular_values(rows, columns, rank, scale):
    torch.manual_seed(rank)
    matrix = scale * torch.randn(rows, rank) @ torch.randn(rank, columns)
    torch.testing.assert_close(orthogonalised(matrix).double(), by_svd(matrix), atol=2e-2, rtol=0)


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalised(torch.zeros(2, 3, 4)).any()


@pytest.mark.parametrize("shape", [(6, 4, 3, 3), (512, 600), (600, 512), (20, 2, 2)])
def test_marked_matrices_take_muons_steps_and_the_rest_adamws(shape):
    torch.manual_seed(0)
    ours = [torch.randn(size).requires_grad_() for size in (shape, (6,), (5, 4))]
    matrix, *theirs = (weight.detach().clone() for weight in ours)
    settings = dict(lr=0.01, betas=(0.9, 0.95), weight_decay=0.1)
    optimizer = MuonAdamW([dict(params=ours[:2], muon=3), dict(params=ours[2:])], **settings)
    adamw, momentum = torch.optim.AdamW(theirs, **settings), 0
    for _ in range(3):
        gradient, *others = (torch.randn_like(weight) for weight in ours)
        for weight, grad in zip(ours + theirs, [gradient, *others, *others], strict=True):
            weight.grad = grad.clone()
        optimizer.step()
        adamw.step()
        momentum = 0.9 * momentum + gradient
        ahead = (gradient + 0.9 * momentum).flatten(1)
        shorter = int(ahead.shape[1] < ahead.shape[0])
        blocks = ahead.split(256, shorter)
        step = torch.cat([by_svd(block) * max(block.shape) ** 0.5 for block in blocks], shorter)
        matrix = 0.999 * matrix - 0.01 * 3 * 0.2 * step.view(shape).float()
    torch.testing.assert_close(ours, [matrix, *theirs], atol=1e-4, rtol=0)


def test_the_float16_scaler_skips_an_overflowed_step():
    weight = torch.ones(3, 3, requires_grad=True)
    optimizer = MuonAdamW([dict(params=[weight], muon=1)], lr=0.1, fused=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale((weight * torch.inf).sum()).backward()
    scaler.step(optimizer)
    assert weight.eq(1).all()
