import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from swin_mm.ops import dispatch
from swin_mm.ops.roi_align import crop_masks, roi_align

SEEDS = st.integers(0, 2**31)
SIZES = st.sampled_from([(7, 7), (14, 14), (1, 1), (2, 5)])


def random_boxes(count, extent):
    """Boxes of all sizes and shapes: some outside the image, empty, or on whole pixels."""
    corner = torch.rand(count, 2) * 1.4 * extent - 0.3 * extent
    boxes = torch.cat([corner, corner + torch.rand(count, 2) ** 3 * 1.5 * extent], dim=1)
    boxes[::3] = boxes[::3].round()
    return boxes


def test_a_ramp_pools_to_the_centres_of_its_bins():
    ramp = torch.arange(8.0) + 10 * torch.arange(8.0)[:, None]  # x + 10 y at a pixel's centre
    rois = torch.tensor([[0.0, 2, 4, 10, 12]])
    pooled = roi_align([ramp[None, None]], rois, torch.tensor([0]), [0.5], (2, 2))
    assert pooled.flatten().tolist() == [26.5, 28.5, 46.5, 48.5]


@pytest.mark.parametrize("gathers", [True, False])
@given(seed=SEEDS, size=SIZES, count=st.integers(0, 12), ratio=st.sampled_from([0, 0, 2]))
def test_values_and_gradients_match_torchvision(gathers, seed, size, count, ratio):
    torch.manual_seed(seed)
    dtype, tolerance = (torch.float32, 1e-4) if seed % 2 else (torch.float64, 1e-10)
    shapes, scales = [(13, 21), (7, 11), (1, 2)], [1 / 4, 1 / 8, 1 / 64]
    maps = [torch.randn(2, 5, *shape, dtype=dtype, requires_grad=True) for shape in shapes]
    rois = torch.cat([torch.randint(2, (count, 1)), random_boxes(count, 80)], dim=1).to(dtype)
    levels = torch.randint(3, (count,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "exporting", lambda: not gathers)
        patch.setattr("swin_mm.ops.cpu.roi_align._CACHED_VALUES", 500)
        found = roi_align(maps, rois, levels, scales, size, ratio)
    expected = sum(
        torchvision.ops.roi_align(x, rois, size, scale, ratio, aligned=True)
        * (levels == level).view(-1, 1, 1, 1)
        for level, (x, scale) in enumerate(zip(maps, scales, strict=True))
    )
    upstream = torch.randn_like(expected)
    results = [(out, *torch.autograd.grad(out, maps, upstream)) for out in (found, expected)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_half_precision_does_not_move_boxes():
    torch.manual_seed(0)
    x = torch.randn(1, 8, 4, 300).bfloat16().requires_grad_()
    rois = torch.tensor([[0.0, 1029, 2, 1035, 11]])
    with torch.autocast("cpu"):
        found = roi_align([x], rois, torch.tensor([0]), [0.25], (7, 7))
    expected = torchvision.ops.roi_align(x.float(), rois, 7, 0.25, aligned=True)
    assert found.dtype == torch.bfloat16
    results = [(y.float(), *torch.autograd.grad(y.sum(), x)) for y in (found, expected)]
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


def test_boxes_that_are_inverted_or_not_finite_pool_nothing():
    rois = torch.tensor([[0, 6, 6, 2, 2], [0, 1, 1, torch.inf, 5], [0, torch.nan, 1, 5, 5]])
    assert not roi_align([torch.ones(1, 2, 8, 8)], rois, torch.zeros(3).long(), [1], (2, 2)).any()


@given(seed=SEEDS, count=st.integers(0, 20))
def test_mask_targets_round_as_torchvision_does(seed, count):
    torch.manual_seed(seed)
    masks = (torch.rand(3, 20, 30) < 0.5).byte().repeat_interleave(3, 1).repeat_interleave(3, 2)
    boxes, owners = random_boxes(count, 70), torch.randint(3, (count,))
    found = crop_masks(masks, boxes, owners, (28, 14))
    rois = torch.cat([owners[:, None], boxes], dim=1)
    expected = torchvision.ops.roi_align(masks[:, None].float(), rois, (28, 14), aligned=True)[:, 0]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert torch.equal(found >= 0.5, expected >= 0.5)
