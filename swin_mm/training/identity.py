"""A start for fresh convolutions from which short runs learn sooner."""

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from swin_mm.registry import HOOKS
from swin_mm.weights import unwrap

_NOISE = 0.3  # of the stock random weights is kept, so that the outer taps differ


@HOOKS.register_module()
class NearIdentityHook(Hook):
    """Starts the 3×3 convolutions of the neck and the mask head close to the identity.

    A stack of random ones scrambles the backbone's features, and a short run is spent undoing it.
    """

    def before_train(self, runner: Runner) -> None:
        if runner.iter or runner.cfg.get("load_from"):
            return
        for name, layer in unwrap(runner.model).named_modules():
            if isinstance(layer, nn.Conv2d) and ("fpn_convs" in name or "mask_head" in name):
                outputs, inputs, *kernel = layer.weight.shape
                if kernel == [3, 3] and outputs == inputs:
                    with torch.no_grad():
                        layer.weight.mul_(_NOISE)[:, :, 1, 1].diagonal().add_(1)
