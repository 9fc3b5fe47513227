"""Any detector of mmdet's, which predicts through its own code unless a family has a graph."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swin_mm import weights
from swin_mm.config_parts import each, type_name
from swin_mm.models.family import ClassLayer, Family, Graph, Plan, Task
from swin_mm.ops.masks import MaskCrop, paste_masks
from swin_mm.ops.rle import crop_of
from swin_mm.registry import FAMILIES

type LazyCrop = Callable[[], MaskCrop]


class Detections(NamedTuple):
    """What a detector found, best first, before it is given an image and class names."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    crops: list[LazyCrop] | None


@FAMILIES.register_module()
class Detector(Family):
    """Its graph takes an image, its unpadded size, its scale and the least score.

    It gives boxes, scores, labels and perhaps masks, as docs/export.md describes.
    """

    scope = "mmdet"
    types: tuple[str, ...] = (
        *("SingleStageDetector", "SingleStageInstanceSegmentor", "DetectionTransformer"),
        *("TwoStageDetector", "HybridTaskCascade", "SCNet"),
    )
    refused: tuple[str, ...] = "MaskFormer", "TwoStagePanopticSegmentor", "RPN", "FastRCNN"
    slots = "detections"  # what `max_objects` counts
    classless = "rpn_head", "semantic_head"
    class_layers: Mapping[str, ClassLayer] = {
        "fc_cls": ClassLayer(spare=1),
        "fc_reg": ClassLayer(unless="reg_class_agnostic", by_class=True),
        "conv_logits": ClassLayer(unless="class_agnostic"),
        **dict.fromkeys(("conv_cls", "atss_cls", "gfl_cls"), ClassLayer()),
    }

    @property
    def task(self) -> Task:
        masks = any(
            part.get("mask_head") for part in (self.model, *each(self.model.get("roi_head")))
        )
        inside = any("RTMDetIns" in type_name(head) for head in each(self.model.get("bbox_head")))
        return "instance" if masks or inside else "box"

    @property
    def test_cfg(self) -> Mapping[str, Any]:
        """The settings of the last stage."""
        settings: Any = next(iter(each(self.model.get("test_cfg"))), {})
        return settings.get("rcnn") or settings

    @property
    def min_score(self) -> float:
        return self.test_cfg.get("score_thr", 0.0)

    @property
    def max_objects(self) -> int:
        return self.test_cfg.get("max_per_img", 100)

    @property
    def nms_iou(self) -> float:
        return self.test_cfg.get("nms", {}).get("iou_threshold", 0.5)

    def graph(self, module: Any) -> Graph | None:
        def detect(*inputs: Tensor) -> list[Tensor]:
            return [part for part in module.detect(*inputs) if part is not None]

        return detect if getattr(module, "can_detect", False) else None

    def detect(self, graph: Graph, inputs: Tensor, meta: Mapping[str, Any]) -> Detections:
        """One image's objects, in the pixels of its `ori_shape`."""
        boxes, scores, labels, *masks = self.run(graph, inputs, meta)
        crops: list[LazyCrop] | None = None
        if masks:  # each covers its box, and is laid on the image on demand
            settings = meta["ori_shape"][:2], self.test_cfg.get("mask_thr_binary", 0.5)
            crops = [
                partial(_paste, *pair, *settings) for pair in zip(masks[0], boxes, strict=True)
            ]
        return Detections(boxes.float().numpy(), scores.float().numpy(), labels.numpy(), crops)

    def run(self, graph: Graph, inputs: Tensor, meta: Mapping[str, Any]) -> list[Tensor]:
        facts = meta["img_shape"][:2], meta["scale_factor"], self.min_score
        return [part.cpu() for part in graph(inputs, *map(inputs.new_tensor, facts))]

    def detect_by_stock(self, module: Any, inputs: Tensor, meta: Mapping[str, Any]) -> Detections:
        from mmdet.structures import DetDataSample

        padded = dict.fromkeys(("batch_input_shape", "pad_shape"), tuple(inputs.shape[2:]))
        sample = DetDataSample(metainfo={**meta, **padded})
        found = module.predict(inputs, [sample])[0].pred_instances.cpu()
        found = found[found.scores.argsort(descending=True, stable=True)]
        crops: list[LazyCrop] | None = None
        boxes = found.bboxes.float().numpy()
        if "masks" in found:
            cut = [crop_of(mask) for mask in torch.as_tensor(found.masks).bool().numpy()]
            crops = [partial(MaskCrop, *crop) for crop in cut]
            if not boxes.any():  # SOLO leaves them empty
                corners = [(x, y, x + mask.shape[1], y + mask.shape[0]) for x, y, mask in cut]
                boxes = np.array(corners, np.float32).reshape(-1, 4)
        return Detections(boxes, found.scores.float().numpy(), found.labels.numpy(), crops)


def use_group_norm(part: dict, name: str, plan: Plan) -> None:
    """Fresh layers get GroupNorm, which suits small batches; trained ones stay as they are."""
    keys = [key for key in (plan.start or {}).get("state_dict", ()) if name in key]
    if not keys or any(".gn." in key for key in keys):
        width = part.get("conv_out_channels") or part.get("feat_channels") or part["out_channels"]
        part["norm_cfg"] = dict(type="GN", num_groups=math.gcd(32, max(width // 2, 1)))


def keep_anchors(head: Any, name: str, plan: Plan) -> None:
    """A trained head is tied to the anchors that it was trained with."""
    if plan.start and (stored := weights.stored_config(plan.start)):
        head.anchor_generator.update(stored["model"].get(name, {}).get("anchor_generator", {}))


def _paste(probabilities: Tensor, box: Tensor, size: tuple[int, int], threshold: float) -> MaskCrop:
    return paste_masks(probabilities[None], box[None], size, threshold)[0]
