"""Every stock config with a Swin backbone, with ours in its place. See docs/configs.md."""

from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import swin_mm  # isort: skip

from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import InstanceData, PixelData

SIZE = 256  # the DETRs pick 900 of its tokens, and a P6 model halves it six times
CONFIGS = {
    f"{package}::{path.parent.name}/{path.stem}": path
    for package in ("mmdet", "mmseg")
    for path in sorted(
        Path(find_spec(package).origin).parent.glob(".mim/configs/[!_]*/**/*swin*.py")
    )
}


def reason_to_skip(path):
    model = Config.fromfile(path).model
    if "language_model" in model:
        return "mmdet's text encoder calls batch_encode_plus, which transformers 5 lacks"
    if "force_grad_on_level" in (model.get("neck") or {}):
        return "mmdet's FPN lacks an argument that it passes"
    return "it takes a video" if "track_head" in model else None


def fewer_classes(part):
    """With random weights all of V3Det's 13,204 pass the threshold, and NMS takes hours."""
    if isinstance(part, dict) and part.get("num_classes", 0) > 1000:
        part["num_classes"] = 80
    for item in part.values() if isinstance(part, dict) else part:
        if isinstance(item, dict | list):
            fewer_classes(item)


def sample_for(model):
    meta = dict(img_shape=(SIZE, SIZE), ori_shape=(SIZE, SIZE), scale_factor=(1, 1), img_path="")
    labels = torch.zeros(1, SIZE, SIZE, dtype=torch.long)
    labels[:, 40:120, 30:150] = 1
    if hasattr(model, "decode_head"):
        from mmseg.structures import SegDataSample

        return SegDataSample(metainfo=meta, gt_sem_seg=PixelData(data=labels))
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks

    objects = InstanceData(bboxes=torch.tensor([[30, 40, 150, 120.0]]), labels=torch.tensor([1]))
    if model.with_mask or hasattr(model, "panoptic_head"):
        objects.masks = BitmapMasks(labels.numpy().astype(np.uint8), SIZE, SIZE)
    return DetDataSample(metainfo=meta, gt_instances=objects, gt_sem_seg=PixelData(sem_seg=labels))


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_stock_config_trains_and_predicts_on_our_backbone(name):
    if reason := reason_to_skip(CONFIGS[name]):
        pytest.skip(reason)
    config = Config.fromfile(CONFIGS[name])
    fewer_classes(config.model)
    config.model.pop("pretrained", None)
    config.model.data_preprocessor.pop("batch_augments", None)  # they pad to the training size
    if "size" in config.model.data_preprocessor:
        config.model.data_preprocessor.size = (SIZE, SIZE)
    config.model.backbone.init_cfg = None
    stock = deepcopy(config.model.backbone)
    config.model.backbone.type = "swin_mm.SwinTransformer"
    torch.manual_seed(0)
    image = torch.randint(256, (stock.get("in_channels", 3), SIZE, SIZE), dtype=torch.uint8)

    def batch(count):
        return dict(inputs=[image] * count, data_samples=[sample_for(model) for _ in range(count)])

    with DefaultScope.overwrite_default_scope(config.default_scope):
        model, theirs = revert_sync_batchnorm(MODELS.build(config.model)), MODELS.build(stock)
        model.init_weights()
        loss, _ = model.parse_losses(model(**model.data_preprocessor(batch(2), True), mode="loss"))
        loss.backward()
        gradient = model.backbone.patch_embed.projection.weight.grad
        assert gradient.isfinite().all() and gradient.any()
        torch.optim.SGD(model.parameters(), 1e-6).step()

        assert isinstance(model.backbone, swin_mm.SwinTransformer)
        torch.nn.Module.load_state_dict(theirs, model.backbone.state_dict())
        found = []
        for backbone in (model.backbone, theirs):
            model.backbone = backbone
            with torch.no_grad():
                result = model.eval().test_step(batch(1))[0]
                maps = model.backbone(model.data_preprocessor(batch(1))["inputs"])
            semantic = "seg_logits" in result
            scores = result.seg_logits.data if semantic else result.get("pred_instances")
            found.append([*maps, *([scores] if semantic else [])])
            if scores is not None and not semantic:
                found[-1].append(scores.scores.sort().values[-10:])
    for ours, stock in zip(*found, strict=True):  # K-Net cuts its masks, which magnifies rounding
        assert (~ours.isclose(stock, rtol=1e-2, atol=2e-3)).sum() <= 2e-4 * stock.numel()


def test_one_setting_puts_shuffle_into_a_stock_config():
    config = Config.fromfile(CONFIGS["mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco"])
    setting = dict(_delete_=True, type="swin_mm.ShuffleTransformer")
    config.merge_from_dict({"model.backbone": setting})
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(config.model)
    assert isinstance(model.backbone, swin_mm.ShuffleTransformer)
    maps = model.extract_feat(torch.randn(2, 3, 64, 64))
    assert [x.shape[1:3] for x in maps] == [(256, 16 >> level) for level in range(5)]
