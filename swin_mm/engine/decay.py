"""Weight decay that skips every norm and position bias table."""

from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from swin_mm.registry import OPTIM_WRAPPER_CONSTRUCTORS


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class NoDecayConstructor(DefaultOptimWrapperConstructor):
    """mmengine's constructor, with norms found by type after `paramwise_cfg` has been applied.

    Matching names misses norms called `bn` or only numbered. mmengine also lets one custom key
    win alone, so a learning rate for `backbone` would bring decay back to the backbone's norms.
    """

    def __call__(self, model: nn.Module) -> OptimWrapper:
        self.paramwise_cfg: dict = {"custom_keys": {}, **self.paramwise_cfg}  # a group a parameter
        return super().__call__(model)

    def add_params(self, params: list[dict], module: nn.Module, **options: Any) -> None:
        first = len(params)
        super().add_params(params, module, **options)  # calls this for each child too
        is_norm = isinstance(module, _NormBase | nn.LayerNorm | nn.GroupNorm)
        exempt = {
            parameter
            for name, parameter in module.named_parameters(recurse=False)
            if is_norm or name == "relative_position_bias_table"
        }
        for group in params[first:] if exempt else ():
            if group["params"][0] in exempt:
                group["weight_decay"] = 0.0
