"""An ONNX file as a model that OpenMMLab's test loop can run."""

from pathlib import Path
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.structures import InstanceData, PixelData
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.inference import onnx_file
from swin_mm.inference.networks import OnnxNetwork
from swin_mm.inference.preprocessing import Prepared, Preprocessing
from swin_mm.inference.results import Masks
from swin_mm.openmmlab.config import task_of
from swin_mm.registry import MODELS


@MODELS.register_module()
class OnnxModel(BaseModel):
    """Predicts with `Predictor`'s code. `exported` is the config that the file came from."""

    def __init__(self, path: str, device: str | None = None, **exported: Any) -> None:
        super().__init__()
        config, _ = onnx_file.read(Path(path))
        if any(config.model.get(key) != value for key, value in exported.items()):
            raise UserError(f"The model in {path} is fixed. Change its config and export it again.")
        self.semantic = task_of(config) == "semantic"
        self.network = OnnxNetwork(config, Preprocessing(config), device)

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = "predict") -> Any:
        if mode != "predict":
            raise UserError("An ONNX file can only predict. Train from its checkpoint.")
        return [self._predict(*pair) for pair in zip(inputs, data_samples, strict=True)]

    def _predict(self, pixels: Tensor, sample: Any) -> Any:
        shape = tuple(sample.ori_shape[:2])
        prepared = Prepared(pixels, sample.get("scale_factor", (1.0, 1.0)), shape)
        if self.semantic:
            labels = torch.from_numpy(self.network.label(prepared)).long()
            sample.pred_sem_seg = PixelData(data=labels[None].to(pixels.device))
            return sample
        *arrays, crops = self.network.detect(prepared)
        boxes, scores, labels = map(torch.from_numpy, arrays)
        sample.pred_instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        if crops is not None:
            masks = Masks(crops, shape)
            sample.pred_instances.masks = [masks.rle(i) for i in range(len(masks))]
        return sample
