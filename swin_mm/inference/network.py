"""The one route from a prepared image to its objects or labels.

Validation, `test`, `predict` and `Predictor` all take it, with a torch model or an ONNX file.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from torch import Tensor

from swin_mm.inference.onnx.file import OnnxModel
from swin_mm.inference.preprocessing import Normaliser, Prepared
from swin_mm.inference.tiling.grid import Tile
from swin_mm.inference.tiling.instances import detect_in_tiles
from swin_mm.inference.tiling.labels import STRIDE, label_in_tiles, label_type
from swin_mm.models import family_of
from swin_mm.models.detector import Detections
from swin_mm.ops.pixels import resize_argmax


class Network:
    """A model on its device, with the config's normalisation and tiles."""

    def __init__(self, config: Config, model: Any, device: torch.device) -> None:
        self.family, self.model, self.device = family_of(config), model, device
        self.normalise, self.tile = Normaliser(self.family.model), config.get("tile")
        self.graph: Any = model if isinstance(model, OnnxModel) else self.family.graph(model)

    @torch.no_grad()
    def __call__(self, prepared: Prepared) -> Detections | np.ndarray:
        """The objects or the label map, in the pixels of the original image."""
        pixels, size = prepared.pixels, prepared.pixels.shape[:2]
        if self.family.task == "semantic":
            if self.tile:
                return label_in_tiles(partial(self._tile_logits, pixels), size, self.tile)
            return self._label(pixels[:], prepared.meta)
        if self.tile:
            detect = partial(self._tile_objects, pixels)
            return detect_in_tiles(detect, size, self.tile, self.family.nms_iou)
        return self._detect(pixels[:], prepared.meta)

    def _detect(self, pixels: np.ndarray, meta: Mapping[str, Any]) -> Detections:
        inputs = self.normalise(pixels, self.device)
        meta = {"scale_factor": (1.0, 1.0), **meta, "img_shape": pixels.shape[:2]}
        if self.graph:
            return self.family.detect(self.graph, inputs, meta)
        return self.family.detect_by_stock(self.model, inputs, meta)

    def _tile_objects(self, image: np.ndarray, tile: Tile) -> Detections:
        return self._detect(pixels := tile.of(image), {"ori_shape": pixels.shape[:2]})

    def _logits(self, pixels: np.ndarray) -> tuple[Tensor, tuple[int, ...]]:
        """(classes, h, w) at any stride, and the padded size that they cover."""
        inputs = self.normalise(pixels, self.device)
        graph = self.graph or self.family.stock_graph(self.model)
        return self.family.logits(graph, inputs), tuple(inputs.shape[2:])

    def _label(self, pixels: np.ndarray, meta: Mapping[str, Any]) -> np.ndarray:
        """By the same two resizes as mmseg's."""
        logits, padded = self._logits(pixels)
        labels = resize_argmax(
            logits,
            tuple(meta["ori_shape"][:2]),
            padded_size=padded,
            padding=(0, padded[1] - pixels.shape[1], 0, padded[0] - pixels.shape[0]),
            flip=meta["flip_direction"] if meta.get("flip") else None,
            align_corners=self.family.align_corners,
        )
        return labels.cpu().numpy().astype(label_type(len(logits)))

    def _tile_logits(self, image: np.ndarray, tile: Tile) -> Tensor:
        logits, padded = self._logits(pixels := tile.of(image))
        cells, (rows, columns) = (
            [-(-side // STRIDE) for side in size] for size in (padded, pixels.shape[:2])
        )
        if list(logits.shape[1:]) != cells:
            logits = F.interpolate(logits[None], cells, mode="bilinear")[0]
        return logits[:, :rows, :columns]
