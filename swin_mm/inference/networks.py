"""From a prepared image to detections or labels, with the network in torch or in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.inference import onnx_file
from swin_mm.inference.devices import amp_dtype, choose_device
from swin_mm.inference.loading import build_model
from swin_mm.inference.preprocessing import Prepared, Preprocessing
from swin_mm.inference.results import Detections, LazyCrop
from swin_mm.inference.tiling import STRIDE, label_type
from swin_mm.ops.conv import transpose_weights
from swin_mm.ops.masks import MaskCrop, paste_masks
from swin_mm.ops.resize import resize_argmax


class Network:
    """Everything around the network itself, which subclasses run."""

    def __init__(self, config: Config, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.device = torch.device("cpu")
        self.test_cfg = config.model.get("test_cfg") or {}
        final = self.test_cfg.get("rcnn", self.test_cfg)
        self.min_score = final.get("score_thr", 0.0)
        self.nms_iou = final.get("nms", {}).get("iou_threshold", 0.5)
        self.mask_threshold = final.get("mask_thr_binary", 0.5)
        head = config.model.get("decode_head") or {}
        self.head = head if isinstance(head, Mapping) else head[-1]

    def run_detector(self, inputs: Tensor, size: Tensor, scale: Tensor) -> Sequence[Any]:
        """Boxes, scores, labels and, if there is a mask head, mask probabilities."""
        raise NotImplementedError

    def run_segmentor(self, inputs: Tensor) -> Tensor:
        """Logits (1, classes, h, w) at any stride."""
        raise NotImplementedError

    @torch.no_grad()
    def detect(self, prepared: Prepared) -> Detections:
        inputs = self._inputs(prepared)
        size, scale = (
            inputs.new_tensor(prepared.pixels.shape[1:]),
            inputs.new_tensor(prepared.scale),
        )
        boxes, scores, labels, *masks = (
            part.cpu() for part in self.run_detector(inputs, size, scale) if part is not None
        )
        crops: list[LazyCrop] | None = None
        if masks:
            paste = partial(_paste, size=prepared.shape, threshold=self.mask_threshold)
            crops = [partial(paste, *pair) for pair in zip(masks[0].float(), boxes, strict=True)]
        return Detections(boxes.float().numpy(), scores.float().numpy(), labels.numpy(), crops)

    @torch.no_grad()
    def label(self, prepared: Prepared) -> np.ndarray:
        """The label map at the original size, by the same two resizes as mmseg's."""
        inputs = self._inputs(prepared)
        logits = (
            self._slide(inputs) if self.test_cfg.get("mode") == "slide" else self._logits(inputs)
        )
        (height, width), padded = prepared.pixels.shape[1:], tuple(inputs.shape[2:])
        labels = resize_argmax(
            logits,
            prepared.shape,
            padded_size=padded,
            padding=(0, padded[1] - width, 0, padded[0] - height),
            align_corners=self.head.get("align_corners", False),
        )
        return labels.cpu().numpy().astype(label_type(len(logits)))

    @torch.no_grad()
    def logits(self, prepared: Prepared) -> Tensor:
        """(classes, ceil(h / STRIDE), ceil(w / STRIDE)), for blending."""
        inputs = self._inputs(prepared)
        padded, (rows, columns) = (
            [-(-side // STRIDE) for side in image.shape[-2:]] for image in (inputs, prepared.pixels)
        )
        logits = self._logits(inputs)
        if list(logits.shape[1:]) != padded:
            logits = F.interpolate(logits[None], padded, mode="bilinear")[0]
        return logits[:, :rows, :columns]

    def _inputs(self, prepared: Prepared) -> Tensor:
        return self.preprocessing.normalise(prepared.pixels.to(self.device))

    def _logits(self, inputs: Tensor) -> Tensor:
        logits = self.run_segmentor(inputs)[0].float()
        if len(logits) == 1:  # a sigmoid against a threshold is an argmax against its logit
            level = torch.tensor(self.head.get("threshold") or 0.3).logit().item()
            logits = torch.cat([torch.full_like(logits, level), logits])
        return logits

    def _slide(self, inputs: Tensor) -> Tensor:
        """mmseg's `mode='slide'`: the mean of crops' logits, at the size of `inputs`."""
        windows = []
        for side, crop, stride in zip(
            inputs.shape[2:], self.test_cfg["crop_size"], self.test_cfg["stride"], strict=True
        ):
            last = max(side - crop, 0)
            windows.append(
                [slice(start, start + crop) for start in (*range(0, last, stride), last)]
            )
        count, total = inputs.new_zeros(inputs.shape[2:]), None
        for rows, columns in product(*windows):
            part = inputs[..., rows, columns]
            logits = F.interpolate(
                self._logits(part)[None],
                part.shape[2:],
                mode="bilinear",
                align_corners=self.head.get("align_corners", False),
            )[0]
            total = logits.new_zeros(len(logits), *count.shape) if total is None else total
            total[:, rows, columns] += logits
            count[rows, columns] += 1
        assert total is not None
        return total.div_(count)


class OnnxNetwork(Network):
    def __init__(self, config: Config, preprocessing: Preprocessing, device: str | None) -> None:
        super().__init__(config, preprocessing)
        self.session = onnx_file.Session(config.model.path, device)

    def run_detector(self, inputs: Tensor, size: Tensor, scale: Tensor) -> Sequence[Any]:
        return self.session(inputs, size, scale, inputs.new_tensor(self.min_score))

    def run_segmentor(self, inputs: Tensor) -> Tensor:
        return self.session(inputs)[0]


class TorchNetwork(Network):
    """Runs our models by their tensor-only methods, and any other by OpenMMLab's `predict`."""

    def __init__(
        self,
        config: Config,
        preprocessing: Preprocessing,
        checkpoint: Mapping[str, Any],
        device: str | None,
        amp: bool,
    ) -> None:
        super().__init__(config, preprocessing)
        self.device = choose_device(device)
        self.model: Any = build_model(config, checkpoint).to(self.device)
        transpose_weights(self.model)
        dtype = amp_dtype(self.device) if amp else None
        self.autocast: Any = (
            partial(torch.autocast, self.device.type, dtype) if dtype else nullcontext
        )

    def run_detector(self, inputs: Tensor, size: Tensor, scale: Tensor) -> Sequence[Any]:
        with self.autocast():
            return self.model.detect(inputs, size, scale)

    def run_segmentor(self, inputs: Tensor) -> Tensor:
        with self.autocast():
            if has_tensor_method(self.model):
                return self.model.logits(inputs)
            size = inputs.shape[2:]
            return self.model.encode_decode(inputs, [{"img_shape": size, "ori_shape": size}])

    @torch.no_grad()
    def detect(self, prepared: Prepared) -> Detections:
        if has_tensor_method(self.model):
            return super().detect(prepared)
        from mmdet.structures import DetDataSample

        inputs = self._inputs(prepared)
        shapes = dict.fromkeys(("batch_input_shape", "pad_shape"), tuple(inputs.shape[2:]))
        shapes |= {"img_shape": tuple(prepared.pixels.shape[1:]), "ori_shape": prepared.shape}
        sample = DetDataSample(metainfo=shapes | {"scale_factor": prepared.scale})
        with self.autocast():
            found = self.model.predict(inputs, [sample])[0].pred_instances.cpu()
        found = found[found.scores.argsort(descending=True, stable=True)]
        crops = [_cropped(mask.numpy()) for mask in found.masks] if "masks" in found else None
        return Detections(
            found.bboxes.float().numpy(), found.scores.float().numpy(), found.labels.numpy(), crops
        )


def load_network(
    config: Config,
    checkpoint: Mapping[str, Any],
    preprocessing: Preprocessing,
    device: str | None,
    amp: bool,
) -> Network:
    if config.model.type != onnx_file.MODEL_TYPE:
        return TorchNetwork(config, preprocessing, checkpoint, device, amp)
    if amp:
        raise UserError("An ONNX file runs in float32. Leave out --amp, or use its checkpoint.")
    return OnnxNetwork(config, preprocessing, device)


def has_tensor_method(model: Any) -> bool:
    """Whether the model predicts through `detect` or `logits`."""
    if hasattr(model, "logits"):
        from swin_mm.heads.segmentation.heads import FastHead

        return isinstance(model.decode_head, FastHead)
    return getattr(model, "can_detect", False)


def _paste(probabilities: Tensor, box: Tensor, size: tuple[int, int], threshold: float) -> MaskCrop:
    return paste_masks(probabilities[None], box[None], size, threshold)[0]


def _cropped(mask: np.ndarray) -> LazyCrop:
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return partial(MaskCrop, left, top, mask[top : top + height, left : left + width].astype(bool))
