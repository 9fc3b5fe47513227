"""Going on from a trained model: its config, and what the recipe keeps of it."""

import os
from pathlib import Path

from mmengine.config import Config

from swin_mm import weights
from swin_mm.config_parts import type_name
from swin_mm.errors import UserError
from swin_mm.finetune.scale import Scale
from swin_mm.inference.loading import ModelName
from swin_mm.inference.preprocessing import pipeline_steps, zoom_of
from swin_mm.models import family_of
from swin_mm.openmmlab.config import load_config

_SUFFIXES = ".pth", ".pt", ".onnx"


def load_source(model: ModelName) -> Config:
    """The config of what `train` was given. A checkpoint's has `continues`, with its flags."""
    if isinstance(model, Config) or Path(model).suffix.lower() not in _SUFFIXES:
        return load_config(model)
    if Path(model).suffix.lower() == ".onnx":
        raise UserError(f"{model} cannot be trained further. Give its .pth checkpoint.")
    checkpoint = weights.read_checkpoint(model)
    if not (stamp := weights.checkpoint.stamp_of(checkpoint)):
        raise UserError(
            f"{model} was not saved by swin_mm, so it does not describe its model. "
            f"Run `swin-mm train MODEL --weights {model}`."
        )
    flip = stamp["config"].get("started_with", {}).get("flags", {}).get("flip")
    start = dict(load_from=os.path.abspath(model), continues=dict(flip=flip))
    config = Config((weights.stored_config(checkpoint) or {}) | start)
    config.visualizer.vis_backends = [dict(type="LocalVisBackend")]  # as in any config
    return config


def scale_of(config: Config) -> Scale | None:
    """The scale at which a config's model sees its images, if the recipe can express it."""
    if tile := config.get("tile"):
        return Scale(round(tile * zoom_of(config)), tile=tile)
    resizes = (step for step in pipeline_steps(config) if type_name(step) == "Resize")
    if not isinstance(limits := next(resizes, {}).get("scale"), list | tuple):
        return None
    crop = max(limits)
    if family_of(config).task == "semantic":
        crop = min(config.model.data_preprocessor.get("size") or limits)
    return Scale(crop, (max(limits), min(limits)))
