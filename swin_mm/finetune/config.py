"""The config that `train` runs, from a model's own and the flags."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mmengine.config import Config

from swin_mm import catalog
from swin_mm.backbones.base import FROM_SWIN
from swin_mm.config_parts import each, type_name
from swin_mm.data import DatasetInfo, Places, check_dataset
from swin_mm.engine.distributed import process_count
from swin_mm.engine.provenance import record_of, record_to_continue
from swin_mm.errors import UserError
from swin_mm.finetune.earlier import load_source
from swin_mm.finetune.recipe import fine_tune
from swin_mm.inference.loading import ModelName
from swin_mm.log import log, warn
from swin_mm.models import family_of
from swin_mm.openmmlab.config import load_config
from swin_mm.weights import is_backbone_only, read_checkpoint
from swin_mm.weights.layouts import find_backbones

Options = Mapping[str, Any]
_SIZES = range(32, 8193)


def make_config(
    model: ModelName,
    data: Places | None = None,
    *,
    epochs: int | None = None,
    size: int | None = None,
    tile: int | str | None = None,
    batch_size: int | None = None,
    weights: str | Path | None = None,
    seed: int | None = None,
    flip: str | None = None,
    cfg_options: Options | None = None,
    data_options: Options | None = None,
    resumed: Mapping[str, Any] | None = None,
) -> Config:
    """The config that `train` runs: the model's own, or one derived for the folders `data`.

    Args:
        model: A short name from `swin-mm list`, a config file, a config or a checkpoint.
        size: The longer image side for detection, the crop side for semantic segmentation.
        tile: The side of the crops, at the images' own resolution, or 'off'. With neither this
            nor `size`, the sizes of the images and objects decide.
        weights: A path, URL or Hugging Face id of a backbone or a whole model, 'published'
            or 'none'. By default, the config's: ImageNet weights.
        flip: 'none', 'horizontal' or 'all'. By default horizontal, if the classes allow it.
        cfg_options: Dotted config keys and their values. They have the last word.
        data_options: The fields of `swin_mm.data.ReadOptions`.
        resumed: The checkpoint of a run that is to be resumed, whose splits and anchors stay.
    """
    for flag, value in (("epochs", epochs), ("batch-size", batch_size)):
        if value is not None and value < 1:
            raise UserError(f"--{flag} must be at least 1, not {value}")
    if size is not None and size not in _SIZES:
        raise UserError(f"--size must be from {_SIZES[0]} to {_SIZES[-1]} pixels, not {size}")
    cfg_options, data_options = cfg_options or {}, data_options or {}
    # The recipe reads the model and its starting weights, so those options come first too.
    early = {
        key: value for key, value in cfg_options.items() if key.startswith(("model.", "load_from"))
    }
    config = load_config(load_source(model), early)
    if "continues" in config and (data is None or weights):
        raise UserError("to go on from a checkpoint, give --data and no --weights; or see --resume")
    start = _choose_weights(config, model, weights)

    if data is not None:
        _start_shuffle_from_swin(config.model.backbone)
        record = record_of(resumed, data) if resumed else None
        record = record or (record_to_continue(start) if start else None)
        description = check_dataset(data, family_of(config).task, record=record, **data_options)
        warn_of_problems(description)
        if description.task != "semantic" and weights is None and not start:
            _mention_published(config)
        batch_size = cfg_options.get("train_dataloader.batch_size", batch_size or 2)
        step_size = cfg_options.get("effective_batch_size") or batch_size * process_count()
        if not all(type(images) is int and images > 0 for images in (batch_size, step_size)):
            raise UserError("a batch size must be a whole number of at least 1")
        fine_tune(
            config,
            description,
            data_options,
            start=resumed or start,
            epochs=epochs,
            size=size,
            tile=tile,
            batch_size=batch_size,
            step_size=step_size,
            flip=flip,
        )
    elif size or tile or flip or data_options:
        raise UserError("--size, --tile, --flip and the dataset options need --data")
    else:
        if epochs:
            _stretch_schedule(config, epochs)
        if batch_size:
            config.train_dataloader.batch_size = batch_size
    if seed is not None:
        config.merge_from_dict({"randomness.seed": seed})
    return load_config(config, cfg_options)


def warn_of_problems(description: DatasetInfo) -> None:
    for problem in description.problems:
        if problem != description.error:
            warn(problem)


def _mention_published(config: Config) -> None:
    with suppress(UserError):
        catalog.published_weights(config.filename or "")
        log("Starting from ImageNet. On everyday objects, --weights published usually does better")


def _choose_weights(
    config: Config, model: ModelName, weights: str | Path | None
) -> dict[str, Any] | None:
    """Point the config at its starting weights, and return them if they are a whole model."""
    if weights == "published":
        weights = catalog.published_weights(config.filename or str(model))
    if weights is not None:
        config.load_from = config.model.backbone.init_cfg = None
        config.model.pop("pretrained", None)
    source = weights or config.get("load_from")
    if not source or source == "none":
        return None
    source = os.path.abspath(source) if os.path.exists(source) else str(source)
    checkpoint = read_checkpoint(source)
    if is_backbone_only(checkpoint):
        config.model.backbone.init_cfg = dict(type="Pretrained", checkpoint=source)
        config.load_from = None
        return None
    config.load_from = source
    return checkpoint


def _start_shuffle_from_swin(backbone: Any) -> None:
    """Unless the user has Shuffle's own ImageNet weights, which only a browser can fetch."""
    source = (backbone.get("init_cfg") or {}).get("checkpoint")
    if not (source and type_name(backbone) == "ShuffleTransformer"):
        return
    if urlsplit(source).hostname == "drive.google.com":
        swins = (load_config(f"upernet_swin-{size}").model.backbone for size in "tsb")
        twins = (s for s in swins if all(s[k] == backbone.get(k) for k in ("embed_dims", "depths")))
        if twin := next(twins, None):
            backbone.init_cfg = dict(type=FROM_SWIN, checkpoint=twin.init_cfg.checkpoint)
    elif "Shuffle" not in find_backbones(read_checkpoint(source)["state_dict"]).values():
        backbone.init_cfg = dict(backbone.init_cfg, type=FROM_SWIN)


def _stretch_schedule(config: Config, epochs: int) -> None:
    """Run a config's own schedule over another number of epochs."""
    if "max_epochs" not in config.train_cfg:
        raise UserError(
            "this config counts iterations, so --epochs needs --data; "
            "or edit its train_cfg and param_scheduler"
        )
    ratio, config.train_cfg.max_epochs = epochs / config.train_cfg.max_epochs, epochs
    for scheduler in each(config.get("param_scheduler")):
        if scheduler.get("by_epoch", True):
            for key in scheduler.keys() & {"begin", "end", "T_max", "step_size"}:
                scheduler[key] = math.ceil(scheduler[key] * ratio)
            if "milestones" in scheduler:
                scheduler.milestones = [math.ceil(epoch * ratio) for epoch in scheduler.milestones]
