"""Whole models on the GPU, in float32 and bfloat16, against float32 on the CPU."""

import copy

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData, PixelData

from swin_mm.registry import MODELS

HEADS = ["mask-rcnn", "cascade-mask-rcnn", "upernet"]
SIZE = 128, 160
BOXES = [[8, 12, 70, 60], [60, 40, 150, 120], [20, 80, 56, 118]]
TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.1}

pytestmark = [
    pytest.mark.parametrize("attention", ["auto", "torch"]),
    pytest.mark.parametrize("name", [f"{x}_{y}-t" for x in HEADS for y in ("swin", "shuffle")]),
]


@pytest.fixture
def models(cuda, tiny_config, name, attention):
    """The same weights on the CPU and on the GPU, with nothing left to either's random numbers."""
    config = tiny_config(name)
    model = config.model
    model.backbone.drop_path_rate = 0
    if "decode_head" in model:
        model.decode_head.dropout_ratio = model.auxiliary_head.dropout_ratio = 0
    else:
        stages = model.train_cfg.rcnn
        for stage in stages if isinstance(stages, list) else [stages]:
            stage.sampler.num = 256  # every proposal, so that their order does not matter
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(config.default_scope):
        on_cpu = MODELS.build(copy.deepcopy(model))
        on_cpu.init_weights()
        model.backbone.attention = attention
        on_gpu = MODELS.build(model)
        on_gpu.load_state_dict(on_cpu.state_dict())
        yield on_cpu, on_gpu.to(cuda)


def batch(name):
    """Four noisy images of three rectangles, as a data loader gives them."""
    masks = np.zeros((len(BOXES), *SIZE), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, BOXES, strict=True):
        mask[top:bottom, left:right] = 1
    meta = dict(img_shape=SIZE, ori_shape=SIZE, scale_factor=(1.0, 1.0))
    if name.startswith("upernet"):
        from mmseg.structures import SegDataSample

        labels = np.where(masks.any(0), masks.argmax(0), 255)
        sample = SegDataSample(metainfo=meta, gt_sem_seg=PixelData(data=torch.tensor(labels[None])))
    else:
        from mmdet.structures import DetDataSample
        from mmdet.structures.mask import BitmapMasks

        boxes, bitmaps = torch.tensor(BOXES).float(), BitmapMasks(masks, *SIZE)
        objects = InstanceData(bboxes=boxes, labels=torch.arange(3), masks=bitmaps)
        sample = DetDataSample(metainfo=meta, gt_instances=objects)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(100, (4, 3, *SIZE), generator=generator, dtype=torch.uint8)
    images = [image + 40 * i * torch.from_numpy(masks) for i, image in enumerate(noise)]
    return dict(inputs=images, data_samples=[copy.deepcopy(sample) for _ in images])


def precision(model, dtype):
    return torch.autocast(next(model.parameters()).device.type, dtype, dtype != torch.float32)


def train(model, name, dtype):
    """The losses, and every parameter's gradient as one vector."""
    torch.manual_seed(0)  # mmdet samples anchors with the CPU's generator on any device
    with precision(model.train(), dtype):
        losses = model(**model.data_preprocessor(batch(name), True), mode="loss")
    total, parts = model.parse_losses(losses)
    assert total.dtype == torch.float32
    gradients = torch.autograd.grad(total, [p for p in model.parameters() if p.requires_grad])
    losses = {key: value.item() for key, value in parts.items() if "loss" in key}
    return losses, torch.cat([part.flatten() for part in gradients]).cpu()


@torch.no_grad()
def predict(model, name, dtype):
    with precision(model.eval(), dtype):
        return model.test_step(batch(name))[-1].cpu()


def test_training_step(models, name):
    on_cpu, on_gpu = models
    expected_losses, expected_gradient = train(on_cpu, name, torch.float32)
    for dtype, tolerance in TOLERANCE.items():
        losses, gradient = train(on_gpu, name, dtype)
        assert losses == pytest.approx(expected_losses, rel=tolerance, abs=tolerance / 5), dtype
        assert torch.cosine_similarity(gradient, expected_gradient, dim=0) > 1 - 2 * tolerance


def test_prediction(models, name):
    on_cpu, on_gpu = models
    expected = predict(on_cpu, name, torch.float32)
    for dtype, tolerance in TOLERANCE.items():
        got = predict(on_gpu, name, dtype)
        if name.startswith("upernet"):
            logits, wanted = got.seg_logits.data, expected.seg_logits.data
            assert (logits - wanted).abs().max() <= tolerance * wanted.abs().max()
            same = got.pred_sem_seg.data == expected.pred_sem_seg.data
            assert same.float().mean() > 1 - tolerance
            continue
        # Random weights give near ties, so rounding may change which boxes survive.
        found, wanted = got.pred_instances, expected.pred_instances
        assert found.bboxes.dtype == found.scores.dtype == torch.float32
        distances = torch.cdist(wanted.bboxes, found.bboxes, p=torch.inf)
        distance, match = distances.where(wanted.labels[:, None] == found.labels, torch.inf).min(1)
        matched = distance < 1
        assert matched.float().mean() > 1 - 5 * tolerance
        found, wanted = found[match[matched]], wanted[matched]
        torch.testing.assert_close(found.scores, wanted.scores, rtol=tolerance, atol=0)
        assert (found.masks != wanted.masks).sum() <= 2 * tolerance * wanted.masks.sum()
