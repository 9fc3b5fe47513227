"""Reading configs, with a user's mistakes reported as such."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_mm import catalog
from swin_mm.errors import UserError

_AUTHORS_NAMES = {
    "embed_dim": "embed_dims",
    "in_chans": "in_channels",
    "layers": "depths",
    "ape": "use_abs_pos_embed",
    "use_checkpoint": "with_cp",
}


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
    backbone = (config.get("model") or {}).get("backbone") or {}
    if str(backbone.get("type")).endswith(("SwinTransformer", "ShuffleTransformer")):
        refuse_authors_names(backbone)
    return config


def refuse_authors_names(backbone: Mapping[str, Any]) -> None:
    if names := [name for name in _AUTHORS_NAMES if name in backbone]:
        raise UserError(
            "the backbone has arguments of the authors' own code. Write "
            + ", ".join(f"{_AUTHORS_NAMES[name]} for {name}" for name in names)
            + ", or start from one of our configs (see `swin-mm list`)"
        )


def as_literal_text(source: str) -> str:
    """A config's source in which mmengine takes no `{{ ... }}` inside a string for a variable."""
    return source.replace("{{", r"{\x7b")
