"""Reading configs, with a user's mistakes reported as such."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal

from mmengine.config import Config

from swin_mm import catalog
from swin_mm.errors import UserError

Task = Literal["instance", "box", "semantic"]


def load_config(model: str | Path | Config, options: Mapping[str, Any] | None = None) -> Config:
    """The config of a short model name or a file, with dotted `options` merged in."""
    if isinstance(model, Config):
        config = deepcopy(model)
    else:
        path = catalog.config_path(model)
        try:
            config = Config.fromfile(path)
        except Exception as error:  # a config is the user's own program
            raise UserError(f"cannot read the config {path}: {error}") from error
    try:
        config.merge_from_dict(dict(options or {}))
    except (KeyError, TypeError) as error:
        raise UserError(f"cannot apply the config options: {error}") from error
    return config


def task_of(config: Mapping[str, Any] | Config) -> Task:
    """What a config's model predicts: masks of instances, boxes only, or a label map."""
    model = config.get("model")
    if not model:
        raise UserError("the config has no `model`; give a model's name or its whole config")
    if model.get("decode_head"):
        return "semantic"
    return "instance" if (model.get("roi_head") or {}).get("mask_head") else "box"
