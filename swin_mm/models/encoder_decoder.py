"""mmseg's segmentors, such as UPerNet."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.config_parts import each
from swin_mm.models.family import ClassLayer, Family, Graph, Plan, Rates, Task
from swin_mm.registry import FAMILIES


@FAMILIES.register_module()
class EncoderDecoder(Family):
    """Its graph takes an image, and gives logits (1, classes, h, w) at any stride."""

    scope = "mmseg"
    types = ("EncoderDecoder",)
    refused = ("DepthEstimator",)
    class_layers: Mapping[str, ClassLayer] = dict.fromkeys(
        ("conv_seg", "classifier"), ClassLayer(tells_count=True)
    )

    @property
    def task(self) -> Task:
        return "semantic"

    @property
    def head(self) -> Mapping[str, Any]:
        return each(self.model["decode_head"])[-1]

    @property
    def align_corners(self) -> bool:
        return self.head.get("align_corners", False)

    def adapt(self, plan: Plan) -> None:
        self.model.data_preprocessor.size = (plan.size, plan.size)
        # mIoU counts every class alike, so rare classes weigh more.
        pixels = np.array(plan.data.counts("train"), float)
        rarity = np.maximum(pixels / pixels.sum(), 1e-3 / len(pixels)) ** -0.5
        rarity = np.minimum(rarity, 10 * rarity.min())
        class_weight = (rarity * pixels.sum() / (rarity @ pixels)).round(3).tolist()
        for head in self.heads():
            for loss in each(head.get("loss_decode")):
                if loss.type == "CrossEntropyLoss":
                    loss.update(class_weight=class_weight, avg_non_ignore=True)

    def rates(self, pretrained: bool) -> Rates:
        # Adam moves a weight by about the learning rate a step. At the common rate, a short run
        # ends before a per-pixel classifier can give confident logits.
        rates = Rates(multiples={"conv_seg": 10.0}, muon={"_head": 3.0})
        if not pretrained:  # it is unstable at the usual rate
            rates.rate, rates.backbone = 1.4e-4, 0.5
        return rates

    def graph(self, module: Any) -> Graph | None:
        return (lambda image: [module.logits(image)]) if getattr(module, "is_fast", False) else None

    def stock_graph(self, module: Any) -> Graph:
        def encode_decode(image: Tensor) -> list[Tensor]:
            size = image.shape[2:]
            return [module.encode_decode(image, [{"img_shape": size, "ori_shape": size}])]

        return encode_decode

    def logits(self, graph: Graph, inputs: Tensor) -> Tensor:
        """(classes, h, w): of the whole image or, as mmseg's `mode='slide'`, the mean of crops'."""
        settings = self.model.get("test_cfg") or {}
        if settings.get("mode") != "slide":
            return self._run(graph, inputs)
        windows = []
        for side, crop, stride in zip(
            inputs.shape[2:], settings["crop_size"], settings["stride"], strict=True
        ):
            last = max(side - crop, 0)
            windows.append([slice(at, at + crop) for at in (*range(0, last, stride), last)])
        count, total = inputs.new_zeros(inputs.shape[2:]), None
        for rows, columns in product(*windows):
            part = inputs[..., rows, columns]
            logits = self._run(graph, part)[None]
            logits = F.interpolate(logits, part.shape[2:], None, "bilinear", self.align_corners)[0]
            total = logits.new_zeros(len(logits), *count.shape) if total is None else total
            total[:, rows, columns] += logits
            count[rows, columns] += 1
        assert total is not None
        return total.div_(count)

    def _run(self, graph: Graph, inputs: Tensor) -> Tensor:
        logits = graph(inputs)[0][0].float()
        if len(logits) == 1:  # a sigmoid against a threshold is an argmax against its logit
            level = torch.tensor(self.head.get("threshold") or 0.3).logit().item()
            logits = torch.cat([torch.full_like(logits, level), logits])
        return logits
