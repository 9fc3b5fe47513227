"""From what a user names to a config, its weights and its classes."""

import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine import registry as root
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope
from torch import nn
from torch.overrides import TorchFunctionMode

from swin_mm import catalog, weights
from swin_mm.errors import UserError
from swin_mm.inference import onnx_file
from swin_mm.inference.classes import describe_classes
from swin_mm.inference.preprocessing import scope_of, type_name
from swin_mm.openmmlab.config import load_config, task_of
from swin_mm.registry import MODELS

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

    task_of(config)  # refuses a config without a model
    config.model.pop("pretrained", None)
    if "backbone" in config.model:
        config.model.backbone.pop("pretrained", None)
        config.model.backbone.init_cfg = None
    contents["meta"]["dataset_meta"] = describe_classes(config, contents, str(checkpoint))
    return config, contents


def build_model(config: Config, checkpoint: Mapping[str, Any]) -> nn.Module:
    """The config's model on the CPU, in evaluation mode, with every weight from the checkpoint.

    Stock heads become our subclasses, which give the same results but keep memory small on large
    images and can be exported.
    """
    scope = scope_of(config)
    with (
        DefaultScope.overwrite_default_scope(scope),
        _SkipRandomWeights(),
        warnings.catch_warnings(action="ignore", category=UserWarning),  # mmseg's, about its losses
    ):
        try:
            model = root.MODELS.build(ConfigDict(_with_our_heads(config.model.to_dict(), scope)))
        except (KeyError, TypeError, ValueError, AssertionError) as error:
            raise UserError(f"Cannot build the config's model: {error}") from error
    weights.load_weights(model, checkpoint)
    return model.eval().requires_grad_(False)


def _with_our_heads(part: Any, scope: str) -> Any:
    if isinstance(part, list):
        return [_with_our_heads(item, scope) for item in part]
    if not isinstance(part, dict):
        return part
    part = {key: _with_our_heads(value, scope) for key, value in part.items()}
    name = type_name(part)
    if MODELS.declared.get(name, "").startswith("swin_mm.heads") and part["type"] in (
        name,
        f"{scope}.{name}",
    ):
        stock = import_module(f"{scope}.registry").MODELS.get(name)
        if stock and issubclass(MODELS.get(name), stock):  # mmseg's FPN is not mmdet's
            part["type"] = f"swin_mm.{name}"
    return part


class _SkipRandomWeights(TorchFunctionMode):
    """Leaves new parameters unfilled: loading is strict, so it overwrites them all."""

    _FILLS = frozenset({"uniform_", "normal_", "kaiming_uniform_", "erfinv_"})

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in self._FILLS:
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, nn.Parameter):
                return target
        return func(*args, **kwargs)
