"""The one route from a prepared image to its objects or labels.

Validation, `test`, `predict` and `Predictor` all take it, with a torch model or an ONNX file.
"""

import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from torch import Tensor

from swin_mm.inference.onnx.file import OnnxModel
from swin_mm.inference.preprocessing import Normaliser, Prepared, zoom_of
from swin_mm.inference.tiling.grid import MIN_TILE, Tile
from swin_mm.inference.tiling.instances import CONFIDENT, detect_in_tiles
from swin_mm.inference.tiling.labels import STRIDE, label_in_tiles, label_type
from swin_mm.log import warn
from swin_mm.models import family_of
from swin_mm.models.detector import Detections
from swin_mm.ops.pixels import resize_argmax

_LEAST_AREA = 64  # pixels that an object needs for the network to tell it from the next


class Network:
    """A model on its device, with the config's normalisation and tiles."""

    def __init__(self, config: Config, model: Any, device: torch.device) -> None:
        self.family, self.model, self.device = family_of(config), model, device
        self.normalise, self.tile = Normaliser(self.family.model), config.get("tile")
        self.graph: Any = model if isinstance(model, OnnxModel) else self.family.graph(model)
        self.zoom, self.uncapped = zoom_of(config) if self.tile else 1, config.get("uncapped")
        self._warn_once = cache(warn)

    @torch.no_grad()
    def __call__(self, prepared: Prepared) -> Detections | np.ndarray:
        """The objects or the label map, in the pixels of the original image."""
        height, width = size = tuple(prepared.meta["ori_shape"][:2])
        if self.family.task != "semantic":
            return self._objects(prepared, Tile(0, 0, width, height), self.tile or max(size))
        if self.tile:
            return label_in_tiles(partial(self._tile_logits, prepared), (height, width), self.tile)
        return self._label(prepared.pixels[:], prepared.meta)

    def _view(self, prepared: Prepared, tile: Tile, side: int) -> np.ndarray:
        """A part of the original at the model's scale, or smaller if it is wider than `side`."""
        x, y = prepared.meta.get("scale_factor", (1, 1))
        left, top, right, bottom = (round(at * by) for at, by in zip(tile, (x, y) * 2, strict=True))
        zoom = self.zoom * min(1, side / max(tile.size))
        size = [max(round(length * zoom), 1) for length in (right - left, bottom - top)]
        step = max(1, int(0.25 / zoom))  # no need to convert the rest
        pixels = prepared.pixels[
            top : max(bottom, top + 1) : step, left : max(right, left + 1) : step
        ]
        return pixels if zoom == 1 else cv2.resize(pixels, size)

    def _objects(self, prepared: Prepared, area: Tile, side: int) -> Detections:
        """Those in an area, in tiles. One that fills the model's cap is cut into smaller ones."""

        def detect(tile: Tile, may_cut: bool = True) -> Detections:
            tile = Tile(*np.add(tile, area[:2] * 2).tolist())
            if not self.tile and side >= max(prepared.meta["ori_shape"][:2]):
                pixels, meta = prepared.pixels[:], prepared.meta
            else:
                pixels = self._view(prepared, tile, side)
                factors = pixels.shape[1] / tile.size[1], pixels.shape[0] / tile.size[0]
                meta = {"ori_shape": tile.size, "scale_factor": factors}
            found, smaller = self._detect(pixels, meta), max(tile.size) * 2 // 3
            if not may_cut:
                return found
            if smaller >= MIN_TILE and self._is_full(found, pixels.shape):
                return self._objects(prepared, tile, smaller)
            if (found.scores >= CONFIDENT).sum() >= 0.95 * (cap := self.family.max_objects):
                self._warn_once(
                    f"an image fills the model's {cap} {self.family.slots}, so some of its objects "
                    "may be missing. Pass a smaller --tile"
                )
            return found

        survey = partial(detect, may_cut=False)  # it looks for large objects alone
        return detect_in_tiles(detect, area.size, side, self.family.nms_iou, survey)

    def _is_full(self, found: Detections, shape: tuple[int, ...]) -> bool:
        """Whether the cap, or that on proposals behind it, may have cost a confident object."""
        cap = self.family.max_objects
        has_room = shape[0] * shape[1] > _LEAST_AREA * cap
        return bool(self.uncapped and has_room and (found.scores >= CONFIDENT).sum() > 0.75 * cap)

    def _detect(self, pixels: np.ndarray, meta: Mapping[str, Any]) -> Detections:
        inputs = self.normalise(pixels, self.device)
        meta = {"scale_factor": (1.0, 1.0), **meta, "img_shape": pixels.shape[:2]}
        if self.graph:
            return self.family.detect(self.graph, inputs, meta)
        return self.family.detect_by_stock(self.model, inputs, meta)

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

    def _tile_logits(self, prepared: Prepared, tile: Tile) -> Tensor:
        """At a stride of `STRIDE` of the original's pixels."""
        logits, padded = self._logits(self._view(prepared, tile, max(tile.size)))
        cells = [math.ceil(round(side / self.zoom) / STRIDE) for side in padded]
        rows, columns = (-(-side // STRIDE) for side in tile.size)
        if list(logits.shape[1:]) != (cells := np.maximum(cells, (rows, columns)).tolist()):
            logits = F.interpolate(logits[None], cells, mode="bilinear")[0]
        return logits[:, :rows, :columns]
