"""A config's model, with a checkpoint's weights."""

import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from mmengine import registry as root
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope
from torch import nn
from torch.overrides import TorchFunctionMode

from swin_mm import weights
from swin_mm.config_parts import type_name
from swin_mm.errors import UserError
from swin_mm.models.family import family_of
from swin_mm.registry import MODELS


def build_model(config: Config, checkpoint: Mapping[str, Any]) -> nn.Module:
    """The config's model on the CPU, in evaluation mode, with every weight from the checkpoint.

    Stock heads become our subclasses, which give the same results but keep memory small on large
    images and can be exported.
    """
    scope = config.get("default_scope") or family_of(config).scope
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
        # Both packages have an FPN and a Mask2FormerHead, and ours extends just one of each.
        bases = (c for c in MODELS.get(name).__mro__ if not c.__module__.startswith("swin_mm."))
        if next(bases) is import_module(f"{scope}.registry").MODELS.get(name):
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
