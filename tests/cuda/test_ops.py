"""The other Triton kernels, against torch and torchvision on the CPU."""

import random

import pytest
import torch
import torch.nn.functional as F
import torchvision

from swin_mm.ops.boxes import survivors
from swin_mm.ops.pixels import resize_argmax, resize_cross_entropy
from swin_mm.ops.resample import upsample
from swin_mm.ops.roi_align import crop_masks, roi_align
from swin_mm.ops.tokens import project_normed

TOLERANCE = {torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def assert_close(got, expected, tolerance):
    """Each within `tolerance` of its largest value."""
    for i, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert ours.shape == theirs.shape, i
        assert (ours.cpu().double() - theirs).abs().max() <= tolerance * theirs.abs().max(), i


def with_gradients(out, inputs):
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return out, *torch.autograd.grad(out, inputs, upstream.to(out))


def doubled(*tensors):
    return [x.detach().cpu().double().requires_grad_() for x in tensors]


def random_boxes(count, extent):
    """Boxes of all sizes and shapes: some outside the image, empty, or on whole pixels."""
    corner = torch.rand(count, 2) * 1.4 * extent - 0.3 * extent
    boxes = torch.cat([corner, corner + torch.rand(count, 2) ** 3 * 1.5 * extent], dim=1)
    boxes[::3] = boxes[::3].round()
    return boxes


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("channels", [5, 96, 3072])
def test_layer_norm_before_a_linear_layer(device, channels, dtype):
    tokens = 9001 if device.type == "cuda" else 20_000 // channels + 3
    norm, layer = torch.nn.LayerNorm(channels).to(device), torch.nn.Linear(channels, 8).to(device)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    x = (8 + torch.randn(channels, tokens, device=device)).T.requires_grad_()
    inputs = x, *norm.parameters(), *layer.parameters()
    with torch.autocast(device.type, dtype, dtype != torch.float32):
        out = project_normed(norm, layer, x, kernels=True)
    assert out.dtype == dtype
    exact = doubled(*inputs)
    expected = F.linear(F.layer_norm(exact[0], [channels], *exact[1:3]), *exact[3:])
    assert_close(with_gradients(out, inputs), with_gradients(expected, exact), TOLERANCE[dtype])


@pytest.mark.parametrize("seed", range(4))
def test_roi_align(device, seed):
    torch.manual_seed(seed)
    on_gpu, dtype, ratio = device.type == "cuda", [*TOLERANCE][seed % 3], [0, 0, 2, 0][seed]
    count, channels = (300, [256, 5, 64, 320][seed]) if on_gpu else (6, 5)
    size = (7, 7) if on_gpu and seed < 2 else (2, 3)
    shapes, scales = [(13, 21), (7, 11), (1, 2)], [1 / 4, 1 / 8, 1 / 64]
    maps = [torch.randn(2, channels, *s).to(device, dtype).requires_grad_() for s in shapes]
    rois = torch.cat([torch.randint(2, (count, 1)), random_boxes(count, 80)], dim=1)
    levels, exact = torch.arange(count) % 3, doubled(*maps)
    rois[0, 1:] = torch.tensor([60, 50, 10, 5])  # inverted
    rois[:, 1:] += 0.01  # a side of whole bins would round to either number of samples
    rois[:, 3:] -= 0.003
    with torch.autocast(device.type, torch.bfloat16):
        out = roi_align(maps, rois.to(device), levels.to(device), scales, size, ratio)
    expected = sum(
        torchvision.ops.roi_align(x, rois.double(), size, scale, ratio, aligned=True)
        * (levels == level).view(-1, 1, 1, 1)
        for level, (x, scale) in enumerate(zip(exact, scales, strict=True))
    )
    assert out.dtype == dtype
    assert_close(with_gradients(out, maps), with_gradients(expected, exact), TOLERANCE[dtype])


def test_boxes_that_are_not_finite_pool_nothing(device):
    rois = torch.tensor([[0, 1, 1, torch.inf, 5], [0, 1, torch.nan, 5, 5]], device=device)
    maps = [torch.ones(1, 2, 8, 8, device=device)]
    for ratio in (0, 2):
        assert not roi_align(maps, rois, rois[:, 0].long(), [1], (2, 2), ratio).any()


@pytest.mark.parametrize("seed", range(8))
def test_nms_with_ties_and_empty_boxes(device, seed):
    torch.manual_seed(seed)
    count = [1, 2, 63, 64, 65, 200, 300, 9000 if device.type == "cuda" else 500][seed]
    threshold, limit = [0.5, 0.75, 0, 0.25][seed % 4], [-1, 999, 70][seed % 3]
    corners, scores = torch.rand(count, 2) * 3 * count**0.5, torch.randint(20, (count,)) / 20
    boxes = torch.cat([corners, corners + torch.rand(count, 2) * 20], dim=1)
    boxes[::2] = boxes[::2].round()
    expected = torchvision.ops.nms(boxes, scores, threshold)[: limit if limit > 0 else None]
    assert survivors(boxes.to(device), scores.to(device), threshold, limit).cpu().equal(expected)


def test_nms_of_a_chain_keeps_every_other_box(device):
    left = torch.arange(150.0, device=device)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], dim=1)  # IoU 0.6, then 0.33
    assert survivors(boxes, -left, 0.5, 0).tolist() == list(range(0, 150, 2))


@pytest.mark.parametrize("seed", range(6))
def test_resized_cross_entropy(device, seed):
    torch.manual_seed(seed)
    choose, aligned = random.Random(seed).choice, bool(seed % 2)
    classes, scale = (choose([2, 19, 150]), 9) if device.type == "cuda" else (3, 1)
    cells = [1, 2, 3, 4, 5, 3][seed], choose([1, 7, 33])
    size = scale * [3, 8, 7, 2, 5, 12][seed], choose([5, 132])
    logits = (8 * torch.randn(2, classes, *cells, device=device)).requires_grad_()
    labels, weights = torch.randint(classes, (2, *size)), torch.rand(2, *size).round(decimals=1)
    loss, predicted = resize_cross_entropy(logits, labels.to(device), weights.to(device), aligned)
    (exact,) = doubled(logits)
    scores = F.interpolate(exact, size, mode="bilinear", align_corners=aligned)
    expected = (F.cross_entropy(scores, labels, reduction="none") * weights).sum()
    assert_close(with_gradients(loss, logits), with_gradients(expected, exact), 1e-4)
    assert (scores.amax(1) - scores.gather(1, predicted.cpu()[:, None])[:, 0]).max() < 1e-4


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_has_no_finite_loss(device, label):
    labels, logits = torch.tensor([[[0, label]]], device=device), torch.randn(1, 3, 1, 1)
    assert resize_cross_entropy(logits.to(device), labels, labels * 0 + 1)[0].isnan()


@pytest.mark.parametrize("flip", [None, "horizontal", "vertical"])
def test_resized_argmax_undoes_padding_and_flips(device, flip):
    logits = torch.randn(4, 3, 40)
    steps = dict(padded_size=(12, 160), padding=(0, 7, 0, 2), flip=flip)
    labels = resize_argmax(logits.to(device), (7, 201), **steps).cpu()
    scores = F.interpolate(logits[None].double(), (12, 160), mode="bilinear")[..., :10, :153]
    scores = scores.flip(3 if flip == "horizontal" else 2) if flip else scores
    scores = F.interpolate(scores, (7, 201), mode="bilinear")[0]
    assert (scores.amax(0) - scores.gather(0, labels[None])[0]).max() < 1e-5


def test_upsampling_in_half_precision(cuda):
    for cells, size in [((1, 1), (16, 16)), ((13, 20), (25, 40))]:
        x = torch.randn(2, 24, *cells, device=cuda).bfloat16().requires_grad_()
        with torch.autocast("cuda", torch.bfloat16):
            out = upsample(x, size, False)
        (exact,) = doubled(x)
        expected = F.interpolate(exact, size, mode="bilinear")
        assert_close(with_gradients(out, x), with_gradients(expected, exact), 1.5e-2)


def test_mask_targets_of_many_objects(cuda):
    torch.manual_seed(0)
    masks = (torch.rand(70, 20, 30) < 0.5).byte()
    boxes, owners = random_boxes(200, 25), torch.randint(70, (200,))
    rois = torch.cat([owners[:, None], boxes], dim=1)
    expected = torchvision.ops.roi_align(masks[:, None].float(), rois, 28, aligned=True)[:, 0]
    assert_close([crop_masks(masks, boxes.to(cuda), owners.to(cuda), (28, 28))], [expected], 1e-4)
