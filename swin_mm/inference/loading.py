"""From what a user names to a config, its weights and its classes."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_mm import catalog, weights
from swin_mm.errors import UserError
from swin_mm.inference.onnx import file as onnx_file
from swin_mm.models.classes import describe_classes
from swin_mm.openmmlab.config import load_config

type ModelName = str | Path | Config


def resolve(
    checkpoint: str | Path, model: ModelName | None = None, *, to_predict: bool = False
) -> tuple[Config, dict[str, Any]]:
    """The config and the contents of a checkpoint, an ONNX file or a published model's name.

    The contents' `meta["dataset_meta"]` always has `classes` and `class_ids`. An ONNX file has an
    empty `state_dict`, and a config whose model runs the file; `to_predict` promises that nothing
    will be built from that config.
    """
    if onnx_file.is_onnx(checkpoint):
        if model is not None:
            raise UserError(f"{checkpoint} holds its whole model. Leave out --model.")
        return onnx_file.read(Path(checkpoint), to_predict=to_predict)

    if str(checkpoint) in catalog.MODELS and not Path(checkpoint).is_file():
        model = checkpoint if model is None else model
        checkpoint = catalog.published_weights(checkpoint)
    given = None if model is None else load_config(model)  # a slip here should not cost a download
    contents = weights.read_checkpoint(checkpoint)
    if weights.is_backbone_only(contents):
        raise UserError(
            f"{checkpoint} holds a backbone but no trained heads. Train from it first: "
            f"`swin-mm train MODEL --data DIR --weights {checkpoint}`."
        )
    if given is not None:
        config = given
    elif (stored := weights.stored_config(contents)) is not None:
        config = Config(stored)
    else:
        raise UserError(
            f"{checkpoint} was not saved by swin_mm, so it does not describe its model. "
            "Add --model with the model's name (see `swin-mm list`) or its config file."
        )

    meta = describe_classes(config, contents, str(checkpoint))
    config.model.pop("pretrained", None)
    if "backbone" in config.model:
        config.model.backbone.pop("pretrained", None)
        config.model.backbone.init_cfg = None
    contents["meta"]["dataset_meta"] = meta
    return config, contents
