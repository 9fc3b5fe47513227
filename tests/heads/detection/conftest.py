import copy

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from torch import nn

from swin_mm.registry import MODELS as OURS


class Pyramid(nn.Module):
    """A cheap backbone, so that time goes to the heads."""

    def __init__(self, widths):
        super().__init__()
        inputs, strides = [3, *widths[:-1]], [4, 2, 2, 2]
        self.stages = nn.ModuleList(map(nn.Conv2d, inputs, widths, strides, strides, strict=True))

    def forward(self, x):
        maps, x = [], x.contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            x = stage(x).tanh()
            maps.append(x)
        return maps


def retyped(part, names):
    if isinstance(part, list):
        return [retyped(item, names) for item in part]
    if isinstance(part, dict):
        return type(part)({key: retyped(value, names) for key, value in part.items()})
    return names(part) if isinstance(part, str) else part


@pytest.fixture(scope="session")
def twins():
    """Our model and mmdet's from one config, with the same lively random weights."""

    def build(config, dtype=torch.float64):
        ours = copy.deepcopy(config.model)
        ours.backbone = dict(type=Pyramid, widths=ours.neck.in_channels)
        stock = retyped(copy.deepcopy(ours), lambda name: name.removeprefix("swin_mm."))
        with DefaultScope.overwrite_default_scope("mmdet"):
            ours, stock = (revert_sync_batchnorm(MODELS.build(model)) for model in (ours, stock))
        assert type(ours) is OURS.get(type(stock).__name__)
        torch.manual_seed(0)
        for name, tensor in stock.state_dict().items():
            if tensor.dim() > 1:
                nn.init.normal_(
                    tensor, std=(0.3 if "_reg" in name else 1.4) / tensor[0].numel() ** 0.5
                )
            elif tensor.is_floating_point():
                nn.init.uniform_(
                    tensor, *((-0.2, 0.2) if name.endswith(("bias", "mean")) else (0.5, 1.5))
                )
        ours.load_state_dict(stock.state_dict())
        return ours.to(dtype), stock.to(dtype)

    return build


@pytest.fixture(scope="session")
def batch():
    """Padded inputs and samples, from (height, width, number of objects) per image."""

    def make(*images, dtype=torch.float64, seed=0):
        rng = np.random.default_rng(seed)
        padded = [(-(-h // 32) * 32, -(-w // 32) * 32) for h, w, _ in images]
        full = tuple(map(max, zip(*padded, strict=True)))
        inputs, samples = torch.zeros(len(images), 3, *full, dtype=dtype), []
        for i, (height, width, count) in enumerate(images):
            inputs[i, :, :height, :width] = torch.from_numpy(rng.normal(size=(3, height, width)))
            corner = rng.uniform(0, 0.5, (count, 2)) * (width, height)
            sides = rng.uniform(0.15, 0.5, (count, 2)) * (width, height)
            ys, xs = np.ogrid[: full[0], : full[1]]
            discs = [
                ((xs - x - w / 2) / w) ** 2 + ((ys - y - h / 2) / h) ** 2 < 0.25
                for (x, y), (w, h) in zip(corner, sides, strict=True)
            ]
            original = (height * 3 // 2, width * 4 // 3)
            sample = DetDataSample(
                metainfo=dict(
                    img_shape=(height, width),
                    pad_shape=padded[i],
                    ori_shape=original,
                    scale_factor=(width / original[1], height / original[0]),
                )
            )
            sample.gt_instances = InstanceData(
                bboxes=torch.from_numpy(np.hstack([corner, corner + sides])).round().float(),
                labels=torch.from_numpy(rng.integers(0, 3, count)),
                masks=BitmapMasks([disc.astype(np.uint8) for disc in discs], *full),
            )
            samples.append(sample)
        return inputs, samples

    return make
