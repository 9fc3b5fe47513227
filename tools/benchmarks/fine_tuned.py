"""A fine-tuned checkpoint: our whole `Predictor` call, against OpenVINO on our export of it."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F

import swin_mm
from benchmarks.harness import Settings, Workload
from benchmarks.models import DETECTION_SIZE, SEGMENTATION_SIZE
from swin_mm.config_parts import scored_dataset
from swin_mm.data import load_image
from swin_mm.data.images import read_pixels
from swin_mm.inference.loading import resolve
from swin_mm.models import family_of


class FineTuned(Workload):
    """The image is stretched to the other rows' size. OpenVINO runs the network alone."""

    def __init__(self, settings: Settings, name: str) -> None:
        super().__init__(settings, name)
        assert settings.checkpoint and settings.image
        config, _ = resolve(settings.checkpoint)
        self.semantic = family_of(config).task == "semantic"
        size = self.scaled(SEGMENTATION_SIZE if self.semantic else DETECTION_SIZE)
        for step in scored_dataset(config)["pipeline"]:
            if step["type"] == "Resize":
                step["scale"] = size[::-1]
        self.image = cv2.resize(load_image(settings.image), size[::-1])
        self.result: Any = None
        self.predictor = swin_mm.Predictor(
            settings.checkpoint, config, device="cpu", amp=settings.amp
        )
        self.classes = len(self.predictor.classes)
        if name == "OpenVINO":
            pixels = self.predictor.pipeline(read_pixels(self.image))[1].pixels
            self.inputs = [self.predictor.network.normalise(pixels[:])]
            if not self.semantic:
                extras = size, (1, 1), self.predictor.network.family.min_score
                self.inputs += [torch.tensor(extra, dtype=torch.float32) for extra in extras]
            del self.predictor
            self.compiled = self._compile(Path(settings.checkpoint))

    def _compile(self, checkpoint: Path) -> Any:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # keeps it offline
        import openvino

        options: dict[str, Any] = {"INFERENCE_NUM_THREADS": self.settings.threads}
        options["INFERENCE_PRECISION_HINT"] = "bf16" if self.settings.amp else "f32"
        with tempfile.TemporaryDirectory() as folder:
            file = self.settings.onnx or swin_mm.export(checkpoint, Path(folder, "model.onnx"))
            return openvino.compile_model(file, "CPU", options)

    def run(self) -> None:
        if self.name == "OpenVINO":
            self.result = self.compiled([part.numpy() for part in self.inputs]).to_tuple()
        else:
            self.result = self.predictor(self.image)

    def output(self) -> dict[str, np.ndarray] | None:
        """Each class's area, or the sum of its detections' scores."""
        if self.settings.amp:  # the sides round different things; `swin-mm test` scores ours
            return None
        if self.name != "OpenVINO":
            labels, scores = self.result.labels, getattr(self.result, "scores", None)
        elif self.semantic:
            logits = F.interpolate(
                torch.tensor(self.result[0]), self.image.shape[:2], mode="bilinear"
            )
            labels, scores = logits.argmax(1).numpy(), None
        else:
            _, scores, labels, *_ = self.result
        totals = np.bincount(labels.flatten(), scores, self.classes)
        return {"class areas" if self.semantic else "total scores": totals}
