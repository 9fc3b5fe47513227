"""Whole models, ours and stock, with the same weights and inputs."""

import zlib
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData, PixelData
from torch import Tensor

from benchmarks.harness import Settings, Workload
from swin_mm.engine import heap
from swin_mm.engine.optimizer import merge_groups
from swin_mm.models import family_of
from swin_mm.openmmlab.config import load_config

DETECTION_SIZE, SEGMENTATION_SIZE = (800, 1216), (512, 512)
_GAINS = {
    "_reg.": 0.05,
    "fc_cls.": 2.8,
    "_head.": 1.4,
    "": 0.7,
}  # by the first part that a name has
_OBJECTS = 7  # in an image, as in COCO


def _use_stock_types(part: Any) -> None:
    if isinstance(part, dict):
        if "type" in part and part["type"] != "swin_mm.ShuffleTransformer":  # it has no stock twin
            part["type"] = part["type"].removeprefix("swin_mm.")
        part = list(part.values())
    for child in part if isinstance(part, list | tuple) else ():
        _use_stock_types(child)


def model_config(model: str, *, stock: bool, attention: str = "auto") -> Config:
    """A published config, of our modules or of mmdet's and mmseg's own."""
    config = load_config(model, {"model.backbone.init_cfg": None})
    init_default_scope(config.default_scope)
    if stock:
        _use_stock_types(config.model)
    else:
        config.model.backbone.attention = attention
    return config


@torch.no_grad()
def build(config: dict, device: torch.device) -> Any:
    """A module whose random weights follow from their names, and so are the same on each side.

    They keep activations near 1, so that class scores spread and a detector fills its quota.
    """
    module = revert_sync_batchnorm(MODELS.build(config))
    for name, weight in module.named_parameters():
        noise = torch.randn(weight.shape, generator=_generator(name))
        if weight.dim() == 1:
            weight.copy_(0.05 * noise + name.endswith("weight"))
        else:
            gain = next(gain for part, gain in _GAINS.items() if part in name)
            weight.copy_(noise * gain / weight[0].numel() ** 0.5)
    return module.to(device)


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def patches(index: int, channels: int, values: int, size: tuple[int, int]) -> Tensor:
    coarse = torch.randint(values, (1, channels, 13, 17), generator=_generator(str(index)))
    return F.interpolate(coarse.byte(), size)[0]


def image(index: int, size: tuple[int, int]) -> Tensor:
    """(3, H, W) uint8: coloured patches under noise."""
    noise = torch.randint(64, (3, *size), dtype=torch.uint8, generator=_generator("noise"))
    return patches(index, 3, 192, size) + noise


def objects(index: int, size: tuple[int, int]) -> InstanceData:
    from mmdet.structures.mask import BitmapMasks

    random, limits = np.random.default_rng(index), np.array(size[::-1])
    sides = limits * 2 ** random.uniform(-4, -1, (_OBJECTS, 1))
    corners = (limits - sides) * random.random((_OBJECTS, 2))
    boxes, masks = np.hstack([corners, corners + sides]), np.zeros((_OBJECTS, *size), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.astype(int), strict=True):
        mask[top:bottom, left:right] = np.tri(bottom - top, right - left)
    labels = torch.from_numpy(random.integers(80, size=_OBJECTS))
    masks = BitmapMasks(masks, *size)
    return InstanceData(bboxes=torch.tensor(boxes).float(), labels=labels, masks=masks)


class _WholeModel(Workload):
    training: bool

    def __init__(self, head: str, settings: Settings, name: str) -> None:
        super().__init__(settings, name)
        model = f"{head}_swin-{settings.model_size}"
        self.config = model_config(model, stock=name != "swin_mm", attention=settings.attention)
        torch.backends.cudnn.benchmark = self.config.env_cfg.get("cudnn_benchmark", False)
        self.semantic = family_of(self.config).task == "semantic"
        self.enlarge(1)
        if self.semantic:
            self.config.model.data_preprocessor.size = self.size
        self.config.model.data_preprocessor.pop("batch_augments", None)  # pads to one size
        self.model = build(self.config.model, self.device).train(self.training)

    def enlarge(self, pixels: float) -> tuple[int, int]:
        """Go on with images of this many times the usual pixels, and return their size."""
        self.size = self.scaled(SEGMENTATION_SIZE if self.semantic else DETECTION_SIZE, pixels**0.5)
        batch = range(self.settings.batch or 1 + self.training)
        self.images = [image(index, self.size) for index in batch]
        self.samples = [self._sample(index) for index in batch]
        return self.size

    def _sample(self, index: int) -> Any:
        meta = {"img_shape": self.size, "ori_shape": self.size, "scale_factor": (1.0, 1.0)}
        if self.semantic:
            from mmseg.structures import SegDataSample

            sample = SegDataSample(metainfo=meta)
            if self.training:
                sample.gt_sem_seg = PixelData(data=patches(index, 1, 150, self.size).long())
        else:
            from mmdet.structures import DetDataSample

            sample = DetDataSample(metainfo=meta)
            if self.training:
                sample.gt_instances = objects(index, self.size)
        return sample

    def batch(self) -> dict:
        samples = [sample.clone() for sample in self.samples]
        data = {"inputs": self.images, "data_samples": samples}
        return self.model.data_preprocessor(data, self.training)


class Prediction(_WholeModel):
    """From decoded images to full-size label maps, or boxes with full-size masks."""

    training = False

    def __init__(self, head: str, settings: Settings, name: str) -> None:
        super().__init__(head, settings, name)
        self.result: Any = None

    @torch.no_grad()
    def run(self) -> None:
        self.result = None
        with self.autocast():
            self.result = self.model(**self.batch(), mode="predict")[0]

    def output(self) -> dict[str, np.ndarray]:
        if not self.semantic:
            found = self.result.pred_instances
            if self.settings.amp:  # it reorders random weights' near ties, so other objects win
                scores = found.scores.float().cpu().numpy()
                return {"quartiles of the scores": np.quantile(scores, [0.25, 0.5, 0.75])}
            fields = {"boxes": found.bboxes, "scores": found.scores, "labels": found.labels}
            masks = found.get("masks", torch.zeros(len(found), 1, 1))
            fields["masks"], kept = masks[:, ::4, ::4], found.scores.cpu() > 0
            return {key: value.float().cpu()[kept].numpy() for key, value in fields.items()}
        return {"logits": self.result.seg_logits.data[:, ::3, ::3].float().cpu().numpy()}


class TrainingStep(_WholeModel):
    """Forward, losses, backward and AdamW, with the published recipe's settings."""

    training = True

    def __init__(self, head: str, settings: Settings, name: str) -> None:
        from mmengine.optim import build_optim_wrapper

        super().__init__(head, settings, name)
        self.lifelong = ExitStack()
        if name == "swin_mm":  # as our Runner trains
            self.config.optim_wrapper.optimizer.fused = True
            heap.is_allowed = True
            self.lifelong.enter_context(heap.keeping_freed_memory(self.device))
        self.optimizer = build_optim_wrapper(self.model, self.config.optim_wrapper)
        if name == "swin_mm":
            merge_groups(self.optimizer.optimizer)
        self.losses: list[dict[str, Tensor]] = []

    def run(self) -> None:
        torch.manual_seed(len(self.losses))
        with self.autocast():
            loss, parts = self.model.parse_losses(self.model(**self.batch(), mode="loss"))
        self.optimizer.update_params(loss)
        self.losses.append({key: value.detach() for key, value in parts.items() if "loss" in key})

    def output(self) -> dict[str, np.ndarray]:
        """The first step's losses: Adam magnifies rounding, so later ones drift apart."""
        return {"losses": np.array([float(value) for _, value in sorted(self.losses[0].items())])}
