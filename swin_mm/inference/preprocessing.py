"""A config's test pipeline and data preprocessor, applied to an image that is already in memory."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmcv.transforms import Resize
from mmengine.config import Config
from mmengine.registry import TRANSFORMS, DefaultScope
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.openmmlab.config import task_of

Size = tuple[int, int]  # height, width

_LOADERS = ("LoadImage", "LoadImageFromFile", "LoadImageFromNDArray")
_LEAVE_THE_IMAGE = ("LoadAnnotations", "LoadLabelMap", "PackDetInputs", "PackSegInputs")
_PREPROCESSORS = ("DetDataPreprocessor", "SegDataPreProcessor", "ImgDataPreprocessor")


class Prepared(NamedTuple):
    """An image as the test pipeline leaves it."""

    pixels: Tensor  # (3, h, w), BGR
    scale: tuple[float, float]  # x, y: how much the original was enlarged
    shape: Size  # of the original


def scope_of(config: Config) -> str:
    """The library whose registries the config's bare type names belong to."""
    return config.get("default_scope") or ("mmseg" if task_of(config) == "semantic" else "mmdet")


def scored_dataset(config: Config) -> Mapping[str, Any]:
    """The config of the dataset that `test` would score, inside any wrappers."""
    dataset = (config.get("test_dataloader") or config.get("val_dataloader") or {}).get(
        "dataset", {}
    )
    while inner := dataset.get("dataset") or dataset.get("datasets"):
        dataset = inner if isinstance(inner, Mapping) else inner[0]
    return dataset


def type_name(part: Mapping[str, Any]) -> str:
    """A config part's class name, without its scope."""
    kind = part.get("type", "")
    return getattr(kind, "__name__", kind).rpartition(".")[2]


def only_resizes(config: Config) -> bool:
    """Whether `Preprocessing` gets by without building anything that the config names."""
    return all(
        type_name(step) in ("Resize", *_LOADERS, *_LEAVE_THE_IMAGE) for step in _pipeline(config)
    )


def _pipeline(config: Config) -> list[Mapping[str, Any]]:
    return scored_dataset(config).get("pipeline") or config.get("test_pipeline") or []


class Preprocessing:
    """Resizing, normalisation and padding as in `test`. The usual steps need no mmdet or mmseg."""

    def __init__(self, config: Config) -> None:
        if not (pipeline := _pipeline(config)):
            raise UserError("The config has no test pipeline. Give it a test_dataloader.")
        loader, *rest = pipeline
        if type_name(loader) not in _LOADERS or "color" not in loader.get("color_type", "color"):
            raise UserError(
                f"Prediction reads colour images, but the test pipeline has {dict(loader)}. "
                "Use `swin-mm test` for this model."
            )
        self.as_float = loader.get("to_float32", False)
        self.steps = [dict(step) for step in rest if type_name(step) not in _LEAVE_THE_IMAGE]
        self._transforms = [_build(step, scope_of(config)) for step in self.steps]

        settings = config.model.get("data_preprocessor") or {"type": "ImgDataPreprocessor"}
        if type_name(settings) not in _PREPROCESSORS:
            raise UserError(
                f"Prediction knows {', '.join(_PREPROCESSORS)}, but not {type_name(settings)}. "
                "Use one of them, or `swin-mm test` for this model."
            )
        self.rgb = bool(settings.get("bgr_to_rgb") or settings.get("rgb_to_bgr"))
        self.mean = list(settings.get("mean") or [0.0])
        self.std = list(settings.get("std") or [1.0])
        padding = settings.get("test_cfg") or {}  # mmseg's way; mmdet's keys are at the top
        self.divisor = padding.get("size_divisor") or settings.get("pad_size_divisor", 1)
        self.min_size = list(padding.get("size") or (0, 0))
        self.pad_value = settings.get("pad_value", settings.get("pad_val", 0))

    def prepare(self, image: np.ndarray, *, native: bool = False) -> Prepared:
        """Run the pipeline on an RGB image. `native` leaves out the steps that resize or pad."""
        shape = image.shape[0], image.shape[1]
        pixels = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        pixels = pixels.astype(np.float32) if self.as_float else pixels
        sample: dict[str, Any] = {"img": pixels, "img_shape": shape, "ori_shape": shape}
        for step, transform in zip(self.steps, self._transforms, strict=True):
            if native and ("Resize" in type_name(step) or "Pad" in type_name(step)):
                continue
            sample = transform(sample)
        tensor = torch.from_numpy(sample["img"]).permute(2, 0, 1)
        return Prepared(tensor, sample.get("scale_factor", (1.0, 1.0)), shape)

    def normalise(self, pixels: Tensor) -> Tensor:
        """(3, h, w) BGR pixels -> the (1, 3, H, W) padded input of the network."""
        _, height, width = pixels.shape
        size = [
            max(side + -side % self.divisor, least)
            for side, least in zip((height, width), self.min_size, strict=True)
        ]
        out = pixels.new_full((1, 3, *size), self.pad_value, dtype=torch.float32)
        image = out[0, :, :height, :width]
        for channel in range(3):
            image[channel] = pixels[2 - channel if self.rgb else channel]
        mean, std = (out.new_tensor(part)[:, None, None] for part in (self.mean, self.std))
        image.sub_(mean).div_(std)
        return out

    def describe(self) -> dict[str, Any]:
        """Everything that another program needs in order to prepare an image."""
        return {
            "steps": self.steps,
            "channels": "RGB" if self.rgb else "BGR",
            "mean": self.mean,
            "std": self.std,
            "pad_to_multiple": self.divisor,
            "pad_to_size": self.min_size,
            "pad_value": self.pad_value,
        }


def _build(step: dict[str, Any], scope: str) -> Callable[[dict], dict]:
    if type_name(step) == "Resize":  # mmdet's and mmseg's differ from mmcv's only for labels
        return Resize(
            **{key: value for key, value in step.items() if key not in ("type", "_scope_")}
        )
    with DefaultScope.overwrite_default_scope(scope):
        return TRANSFORMS.build(step)
