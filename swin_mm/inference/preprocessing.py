"""A config's test pipeline and data preprocessor, applied to an image that is already in memory."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from mmcv.transforms import Resize
from mmengine.config import Config
from mmengine.registry import TRANSFORMS, DefaultScope
from torch import Tensor

from swin_mm.config_parts import scored_dataset, type_name
from swin_mm.data.bands import Pixels, check_bands, for_model, preview, to_rgb
from swin_mm.errors import UserError
from swin_mm.inference.tiling.grid import check_tile
from swin_mm.models import family_of
from swin_mm.ops.precision import constant

_LOADERS = ("LoadImage", "LoadImageFromFile", "LoadImageFromNDArray")
_LEAVE_THE_IMAGE = ("LoadAnnotations", "LoadLabelMap", "PackDetInputs", "PackSegInputs")
_PREPROCESSORS = ("DetDataPreprocessor", "SegDataPreProcessor", "ImgDataPreprocessor")


class Prepared(NamedTuple):
    """An image as the test pipeline leaves it."""

    pixels: Any  # (h, w, 3) BGR: an array, or `Converted`
    meta: Mapping[str, Any]  # OpenMMLab's keys: `ori_shape`, perhaps `scale_factor` and others


class Converted:
    """An image whose parts become what the model reads as they are sliced, so none is copied."""

    def __init__(self, pixels: Pixels, bands: Mapping[str, Any] | None) -> None:
        self.pixels, self.bands, self.shape = pixels, bands, pixels.values.shape

    def __getitem__(self, part: Any) -> np.ndarray:
        return for_model(self.pixels.part(part), self.bands)


def use_tile(config: Config, tile: int | str | None) -> None:
    """Follow `--tile`: a side in the image's pixels, "off", or None for the config's own."""
    check_tile(tile)
    if tile is not None:
        config.tile = None if tile == "off" else tile


def without_resizing(steps: list[Any]) -> list[Any]:
    """A pipeline for tiles, each of which is resized by `zoom_of` alone."""
    return [step for step in steps if not re.search("Resize|Pad", type_name(step))]


def zoom_of(config: Config) -> float:
    """The pipeline's fixed factor. One that fits images to a size leaves tiles as they are."""
    steps = (step for step in _pipeline(config) if type_name(step) == "Resize")
    factor = next(steps, {}).get("scale_factor")
    return factor if isinstance(factor, int | float) else 1.0


def pipeline_steps(config: Config) -> list[dict[str, Any]]:
    """Those that change the image once it is loaded."""
    return [dict(step) for step in _pipeline(config)[1:] if type_name(step) not in _LEAVE_THE_IMAGE]


def only_resizes(config: Config) -> bool:
    """Whether `Pipeline` gets by without building anything that the config names."""
    return all(
        type_name(step) in ("Resize", *_LOADERS, *_LEAVE_THE_IMAGE) for step in _pipeline(config)
    )


def _pipeline(config: Config) -> list[Mapping[str, Any]]:
    return scored_dataset(config).get("pipeline") or config.get("test_pipeline") or []


class Pipeline:
    """The test pipeline, for an image in memory. The usual steps need no mmdet or mmseg."""

    def __init__(self, config: Config) -> None:
        if not (pipeline := _pipeline(config)):
            raise UserError("The config has no test pipeline. Give it a test_dataloader.")
        loader = pipeline[0]
        if type_name(loader) not in _LOADERS or "color" not in loader.get("color_type", "color"):
            raise UserError(
                f"Prediction reads colour images, but the test pipeline has {dict(loader)}. "
                "Use `swin-mm test` for this model."
            )
        self.as_float, self.bands = loader.get("to_float32", False), loader.get("bands")
        steps = pipeline_steps(config)
        self.steps = without_resizing(steps) if config.get("tile") else steps
        scope = config.get("default_scope") or family_of(config).scope
        self._transforms = [_build(step, scope) for step in self.steps]

    def __call__(self, stored: Pixels) -> tuple[np.ndarray, Prepared]:
        """The image as 8-bit RGB to draw on, and as the network takes it."""
        if self.bands:
            check_bands(stored, self.bands)
        shown = preview(stored) if self.bands else to_rgb(stored)
        pixels: Any = Converted(stored if self.bands else Pixels(shown, stored.name), self.bands)
        sample: dict[str, Any] = dict.fromkeys(("img_shape", "ori_shape"), shown.shape[:2])
        if self.steps or self.as_float:
            sample["img"] = pixels[:].astype(np.float32) if self.as_float else pixels[:]
            for transform in self._transforms:
                sample = transform(sample)
            pixels = sample.pop("img")
        return shown, Prepared(pixels, sample)


class Normaliser:
    """What the model's data preprocessor does to one image."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        settings = model.get("data_preprocessor") or {"type": "ImgDataPreprocessor"}
        if type_name(settings) not in _PREPROCESSORS:
            raise UserError(
                f"Prediction knows {', '.join(_PREPROCESSORS)}, but not {type_name(settings)}. "
                "Use one of them, or `swin-mm test` for this model."
            )
        self.channels = (model.get("backbone") or {}).get("in_channels", 3)
        self.rgb = bool(settings.get("bgr_to_rgb") or settings.get("rgb_to_bgr"))
        self.mean = list(settings.get("mean") or [0.0])
        self.std = list(settings.get("std") or [1.0])
        padding = settings.get("test_cfg") or {}  # mmseg's way; mmdet's keys are at the top
        self.divisor = padding.get("size_divisor") or settings.get("pad_size_divisor", 1)
        self.min_size = list(padding.get("size") or (0, 0))
        self.pad_value = settings.get("pad_value", settings.get("pad_val", 0))

    def __call__(self, image: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
        """(h, w, 3) BGR pixels -> the (1, 3, H, W) padded input of the network."""
        pixels = torch.from_numpy(image).permute(2, 0, 1).to(device, non_blocking=True)
        channels, height, width = pixels.shape
        size = [
            max(side + -side % self.divisor, least)
            for side, least in zip((height, width), self.min_size, strict=True)
        ]
        out = pixels.new_full((1, channels, *size), self.pad_value, dtype=torch.float32)
        inside = out[0, :, :height, :width]
        for channel in range(channels):
            inside[channel] = pixels[2 - channel if self.rgb else channel]
        mean, std = (constant(part, out)[:, None, None] for part in (self.mean, self.std))
        inside.sub_(mean).div_(std)
        return out

    def describe(self) -> dict[str, Any]:
        """The settings, for another program."""
        return {
            "channels": "RGB" if self.rgb else "BGR" if self.channels == 3 else "as stored",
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
