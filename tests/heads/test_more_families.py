"""RetinaNet and Mask2Former against mmdet's and mmseg's own modules."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import InstanceData, PixelData
from mmseg.structures import SegDataSample

import swin_mm

NAMES = ["retinanet_swin-t", "mask2former_swin-t", "mask2former-semantic_swin-t"]


def pair(config):
    """Our model and the stock one, with the same random weights."""
    stock = deepcopy(config.model)
    for part in (stock, *stock.values()):
        if isinstance(part, dict) and "type" in part:
            part["type"] = part["type"].removeprefix("swin_mm.")
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(config.default_scope):
        ours, theirs = MODELS.build(config.model), MODELS.build(stock)
    for name, weight in ours.named_parameters():
        if weight.dim() > 1 and "_reg" not in name:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    torch.nn.Module.load_state_dict(theirs, ours.state_dict())
    return ours.eval(), theirs.eval()


def batch(semantic, counts, size=(75, 100)):
    random, samples = np.random.default_rng(0), []
    for count in counts:
        meta = dict(img_shape=size, ori_shape=(150, 200), scale_factor=(0.5, 0.5))
        samples.append(sample := (SegDataSample if semantic else DetDataSample)(metainfo=meta))
        corners = random.integers(0, 40, (count, 2))
        boxes = np.hstack([corners, corners + random.integers(15, 35, (count, 2))])
        masks, labels = np.zeros((count, *size), np.uint8), np.full((1, *size), 255)
        for n, (left, top, right, bottom) in enumerate(boxes):
            masks[n, top:bottom, left:right], labels[0, top:bottom, left:right] = 1, n % 3
        if semantic:
            sample.gt_sem_seg = PixelData(data=torch.tensor(labels))
        else:
            objects = dict(bboxes=torch.tensor(boxes).float(), labels=torch.arange(count) % 3)
            sample.gt_instances = InstanceData(**objects, masks=BitmapMasks(masks, *size))
    images = torch.tensor(random.integers(0, 256, (len(counts), 3, *size), np.uint8))
    return dict(inputs=list(images), data_samples=samples)


@pytest.mark.parametrize("counts", [(4, 0, 2), (0,)])
@pytest.mark.parametrize("name", NAMES)
def test_losses_and_gradients_are_stocks(tiny_config, name, counts):
    found = []
    for model in pair(tiny_config(name)):
        data = model.data_preprocessor(batch("semantic" in name, counts), True)
        torch.manual_seed(1)
        total, parts = model.parse_losses(model(**data, mode="loss"))
        total.backward()
        grads = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
        found.append((parts, {key: grad for key, grad in grads.items() if grad.abs().max() > 1e-4}))
    (ours, our_grads), (theirs, their_grads) = found
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=1e-3, atol=1e-5)
    assert len(their_grads) > 50
    for key, grad in their_grads.items():
        assert (our_grads.get(key, 0) - grad).norm() <= 0.02 * grad.norm() + 1e-3, key


@torch.no_grad()
@pytest.mark.parametrize("name", NAMES)
def test_predictions_are_stocks(tiny_config, name):
    models = pair(tiny_config(name))
    ours, theirs = (model.test_step(batch("semantic" in name, [0]))[0] for model in models)
    if "semantic" in name:
        torch.testing.assert_close(ours.seg_logits.data, theirs.seg_logits.data, rtol=0, atol=1e-4)
        assert (ours.pred_sem_seg.data != theirs.pred_sem_seg.data).float().mean() < 1e-3
        return
    ours, theirs = ours.pred_instances, theirs.pred_instances
    theirs = theirs[theirs.scores.argsort(descending=True, stable=True)]
    theirs = theirs[theirs.scores > 0]
    assert ours.labels.tolist() == theirs.labels.tolist() != []
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=0, atol=1e-4)
    torch.testing.assert_close(ours.bboxes, theirs.bboxes, rtol=0, atol=1e-2)
    assert "masks" not in theirs or (ours.masks != theirs.masks).sum() < 10


@torch.no_grad()
@pytest.mark.parametrize("name", NAMES)
def test_a_stock_checkpoint_predicts_as_in_stock(tiny_config, name, tmp_path):
    config = tiny_config(name)
    _, stock = pair(config)
    meta = {"dataset_meta": {"classes": ("a", "b", "c")}, "cfg": config.pretty_text}
    torch.save({"state_dict": stock.state_dict(), "meta": meta}, tmp_path / "stock.pth")
    for step in config.test_dataloader.dataset.pipeline:
        if step["type"] == "Resize":
            step["scale"] = (96, 64)
    data = batch("semantic" in name, [0], (64, 96))
    data["data_samples"][0].set_metainfo(dict(ori_shape=(64, 96), scale_factor=(1, 1)))
    rgb = data["inputs"][0].flip(0).permute(1, 2, 0).numpy()
    ours, (theirs,) = swin_mm.Predictor(tmp_path / "stock.pth", config)(rgb), stock.test_step(data)
    if "semantic" in name:
        assert np.mean(ours.labels == theirs.pred_sem_seg.data[0].numpy()) > 0.999
    else:
        best = theirs.pred_instances.scores.sort(descending=True).values[:3]
        assert ours.scores[:3] == pytest.approx(best.numpy(), abs=1e-4)
