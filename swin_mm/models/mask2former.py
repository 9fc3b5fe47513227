"""Mask2Former, for instances and for label maps."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from swin_mm.config_parts import type_name
from swin_mm.errors import UserError
from swin_mm.log import warn
from swin_mm.models.detector import Detections, Detector, LazyCrop
from swin_mm.models.encoder_decoder import EncoderDecoder
from swin_mm.models.family import ClassLayer, Graph, Plan, Rates, Task
from swin_mm.ops.pixels import resize_masks
from swin_mm.ops.rle import MaskCrop
from swin_mm.registry import FAMILIES

_CLASS_LAYERS = {"cls_embed": ClassLayer(spare=1, tells_count=True)}


@FAMILIES.register_module()
class Mask2Former(Detector):
    """Its graph's masks are logits of the whole input, at stride 4."""

    class_layers: Mapping[str, ClassLayer] = _CLASS_LAYERS
    slots = "queries"

    @classmethod
    def covers(cls, name: str, model: Mapping[str, Any]) -> bool:
        """Not a panoptic one."""
        return name == "Mask2Former" and not model["panoptic_head"].get("num_stuff_classes", 53)

    @property
    def task(self) -> Task:
        return "instance"

    @property
    def classes(self) -> int:
        return self.model["panoptic_head"].get("num_things_classes", 80)

    @property
    def max_objects(self) -> int:
        queries = self.model["panoptic_head"].get("num_queries", 100)
        return min(queries, self.test_cfg.get("max_per_image", 100))

    @property
    def nms_iou(self) -> float:
        return 0.8  # it has no NMS, so only what two tiles plainly repeat is merged

    def set_classes(self, count: int) -> None:
        for name in ("panoptic_head", "panoptic_fusion_head"):
            self.model[name]["num_things_classes"] = count
        _weigh_classes(self.model["panoptic_head"], count)

    def adapt(self, plan: Plan) -> None:
        model, head = self.model, self.model.panoptic_head
        if plan.data.task == "box":
            raise UserError("Mask2Former needs masks, and the data has none. Try retinanet_swin-t")
        model.data_preprocessor.batch_augments = None  # it pads to the published size
        _adapt_queries(head, model.train_cfg, plan, 2 * plan.most)
        model.test_cfg.update(max_per_image=head.num_queries, score_thr=0.01)
        if plan.most > head.num_queries:
            warn(
                f"a crop holds up to {plan.most} objects, and these weights have "
                f"{head.num_queries} queries, so the rest are not learnt. Pass a smaller --tile"
            )

    def rates(self, pretrained: bool) -> Rates:
        return _rates(pretrained)

    def detect(self, graph: Graph, inputs: Tensor, meta: Mapping[str, Any]) -> Detections:
        """A score is the class's probability times the mean probability of the mask's pixels."""
        _, scores, labels, logits = self.run(graph, inputs, meta)
        sizes = inputs.shape[2:], meta["img_shape"][:2], meta["ori_shape"][:2]
        boxes, shares, crops = [], [], list[LazyCrop]()
        for (left, top, pixels), share in resize_masks(logits, *sizes):
            boxes.append(MaskCrop(left, top, pixels).box)
            shares.append(share)
            crops.append(partial(_unpacked, left, top, np.packbits(pixels), pixels.shape))
        final = scores.numpy() * np.array(shares, np.float32)
        order = np.argsort(-final, kind="stable")[: np.count_nonzero(final)]
        corners = np.array(boxes, np.float32).reshape(-1, 4)[order]
        return Detections(corners, final[order], labels.numpy()[order], [crops[i] for i in order])


@FAMILIES.register_module()
class SemanticMask2Former(EncoderDecoder):
    class_layers: Mapping[str, ClassLayer] = _CLASS_LAYERS

    @classmethod
    def covers(cls, name: str, model: Mapping[str, Any]) -> bool:
        head = model.get("decode_head")
        return (
            name in cls.types and isinstance(head, Mapping) and type_name(head) == "Mask2FormerHead"
        )

    def set_classes(self, count: int) -> None:
        super().set_classes(count)
        _weigh_classes(self.head, count)

    def adapt(self, plan: Plan) -> None:
        head = self.model.decode_head
        self.model.data_preprocessor.size = (plan.size, plan.size)
        _adapt_queries(head, head.train_cfg, plan, 0)

    def rates(self, pretrained: bool) -> Rates:
        return _rates(pretrained)


def _weigh_classes(head: Any, count: int) -> None:
    head["loss_cls"]["class_weight"] = [1.0] * count + [head["loss_cls"]["class_weight"][-1]]


def _adapt_queries(head: Any, train_cfg: Any, plan: Plan, needed: int) -> None:
    state = (plan.start or {}).get("state_dict", {})
    learnt = next((len(x) for key, x in state.items() if key.endswith("query_feat.weight")), None)
    head.num_queries = learnt or max(head.num_queries, needed)
    train_cfg.num_points = min(train_cfg.num_points, (plan.size // 4) ** 2)  # a mask's cells


def _rates(pretrained: bool) -> Rates:
    plain = "query_", "level_e", "sampling_offsets", "attention_weights"
    return Rates(
        rate=3e-4,
        backbone=0.5 if pretrained else 1.0,
        multiples={"cls_embed": 10.0},
        muon={"_head": 3.0, **dict.fromkeys(plain, 0.0)},
    )


def _unpacked(left: int, top: int, bits: np.ndarray, shape: tuple[int, ...]) -> MaskCrop:
    return MaskCrop(
        left, top, np.unpackbits(bits, count=shape[0] * shape[1]).reshape(shape).view(bool)
    )
