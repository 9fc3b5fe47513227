"""The ops that we supply to mmcv, on the CPU and on CUDA, with and without autocast."""

import math

import pytest
import torch
import torch.nn.functional as F

import swin_mm  # noqa: F401  # isort: skip

from mmcv import ops
from mmcv.ops import multi_scale_deform_attn as attention
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    torch.manual_seed(0)
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=[False, True], ids=["float32", "autocast"])
def agree(request, place):
    """agree(ours, theirs, *inputs): in their outputs and gradients. Theirs runs in float64."""

    def check(ours, theirs, *inputs):
        inputs = [x.bfloat16() if request.param else x for x in inputs]
        found = []
        for function, how in ((ours, place), (theirs, torch.float64)):
            leaves = [x.detach().to(how).requires_grad_() for x in inputs]
            with torch.autocast(place.type, torch.bfloat16, request.param and function is ours):
                out = function(*leaves)
            upstream = torch.arange(out.numel()).cos().view(out.shape).to(out)
            found.append([out, *torch.autograd.grad(out, leaves, upstream)])
        for got, expected in zip(*found, strict=True):
            error = (got.cpu() - expected).abs().max() / expected.abs().max()
            assert error < (2e-2 if request.param else 1e-5)

    return check


def test_focal_loss(agree, place):
    labels = torch.randint(4, (50,))  # 3 is the background
    agree(
        lambda x: ops.sigmoid_focal_loss(x, labels.to(place), 2.0, 0.25, None, "none"),
        lambda x: py_sigmoid_focal_loss(x, F.one_hot(labels)[:, :3], reduction="none"),
        4 * torch.randn(50, 3),
    )
    arguments = torch.zeros(1, 2, device=place), labels[:1].to(place) * 0, 2.0, 0.25, None, "none"
    losses = ops.sigmoid_focal_loss(*arguments)[0].tolist()
    assert losses == pytest.approx([math.log(2) / 16, 3 * math.log(2) / 16])


@pytest.mark.parametrize("channels", [3, 32])  # a CPU has a kernel for 32
def test_deformable_attention(agree, place, channels):
    sizes, starts = torch.tensor([[5, 7], [1, 2]]), torch.tensor([0, 35])

    def ours(values, places, weights):
        levels = sizes.to(place), starts.to(place)
        return attention.MultiScaleDeformableAttnFunction.apply(
            values, *levels, places, weights, 64
        )

    def theirs(values, *rest):
        return attention.multi_scale_deformable_attn_pytorch(values, sizes, *rest)

    values, weights = torch.randn(2, 37, 3, channels), torch.rand(2, 9, 3, 2, 4)
    places = (torch.randint(-12, 44, (*weights.shape, 2)) + 0.25) / 32  # some lie outside
    agree(ours, theirs, values, places, weights)
    ramp = torch.arange(37.0).view(1, 37, 1, 1).repeat(1, 1, 1, channels)
    middle = torch.full((1, 1, 1, 2, 1, 2), 0.5)
    found = ours(*(x.to(place) for x in (ramp, middle, middle[..., 0])))
    assert found.flatten().tolist() == pytest.approx([(17 + 35.5) / 2] * channels)


def deformed(x, offsets, weight, mask=None, bias=None):
    """A 3×3 convolution of stride 2 and padding 1, in two groups, one tap at a time."""
    rows, columns = (2 * torch.arange(n) for n in offsets.shape[2:])
    out = 0
    for tap in range(9):
        y = rows[:, None] + tap // 3 - 1 + offsets[:, 2 * tap]
        z = columns + tap % 3 - 1 + offsets[:, 2 * tap + 1]
        grid = torch.stack([(2 * z + 1) / x.shape[3], (2 * y + 1) / x.shape[2]], dim=3) - 1
        taken = F.grid_sample(x, grid, align_corners=False)
        taken = taken if mask is None else taken * mask[:, tap, None]
        out = out + F.conv2d(taken, weight.flatten(2)[..., tap, None, None], groups=2)
    return out if bias is None else out + bias[:, None, None]


def test_deformable_convolutions(agree, place):
    x, weight = torch.randn(2, 4, 7, 9), torch.randn(6, 2, 3, 3)
    offsets, mask = torch.randint(-8, 8, (2, 18, 4, 5)) / 4 + 0.125, torch.rand(2, 9, 4, 5)
    agree(lambda *inputs: ops.deform_conv2d(*inputs, 2, 1, 1, 2), deformed, x, offsets, weight)

    def modulated(x, offsets, weight, mask, bias=None):
        return ops.modulated_deform_conv2d(x, offsets, mask, weight, bias, 2, 1, 1, 2)

    agree(modulated, deformed, x, offsets, weight, mask)
    agree(modulated, deformed, x, offsets, weight, mask, torch.randn(6))
    line = torch.tensor([[[[0, 10, 20.0]]]], device=place)
    half_right = torch.tensor([0, 0.5], device=place).view(1, 2, 1, 1).repeat(1, 1, 1, 3)
    found = ops.deform_conv2d(line, half_right, line[..., :1] + 1)
    assert found.flatten().tolist() == [5, 15, 10]
