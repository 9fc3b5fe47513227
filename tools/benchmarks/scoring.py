"""COCO box and mask AP of made-up detections, from reading the annotations to the scores."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as rle

from benchmarks.harness import Settings, Workload

_IMAGES, _OBJECTS, _DETECTIONS, _HEIGHT, _WIDTH = 1000, 7, 100, 480, 640
_CLASSES = [f"class {label}" for label in range(80)]


def _diamond(box: np.ndarray) -> list[float]:
    left, top, right, bottom = box.tolist()
    x, y = (left + right) / 2, (top + bottom) / 2
    return [left, y, x, top, right, y, x, bottom]


def _image(index: int) -> tuple[list[dict], dict]:
    """An image's annotations, and detections that lie near them."""
    random = np.random.default_rng(index)
    sides = 2 ** random.uniform(4, 8, (_OBJECTS, 1)) * np.ones(2)
    corners = ([_WIDTH, _HEIGHT] - sides) * random.random((_OBJECTS, 2))
    boxes, labels = np.hstack([corners, corners + sides]), random.integers(80, size=_OBJECTS)
    annotations = [
        {
            "id": index * _OBJECTS + n + 1,
            "image_id": index,
            "category_id": int(labels[n]) + 1,
            "bbox": [*corners[n], *sides[n]],
            "area": sides[n].prod() / 2,
            "segmentation": [_diamond(boxes[n])],
            "iscrowd": 0,
        }
        for n in range(_OBJECTS)
    ]
    near, scores = random.integers(_OBJECTS, size=_DETECTIONS), random.random(_DETECTIONS)
    spread = sides[near, :1] * (1.1 - scores[:, None]) / 3
    found = boxes[near] + spread * random.uniform(-1, 1, (_DETECTIONS, 4))
    named = np.where(scores > 0.7, labels[near], random.integers(80, size=_DETECTIONS))
    masks = rle.frPyObjects([_diamond(box) for box in found], _HEIGHT, _WIDTH)
    detections = {
        "bboxes": torch.tensor(found).float(),
        "scores": torch.tensor(scores).float(),
        "labels": torch.tensor(named),
        "masks": [{"size": mask["size"], "counts": mask["counts"].decode()} for mask in masks],
    }
    sample = {"img_id": index, "ori_shape": (_HEIGHT, _WIDTH), "pred_instances": detections}
    return annotations, sample


class CocoScoring(Workload):
    def __init__(self, settings: Settings, name: str) -> None:
        super().__init__(settings, name)
        from swin_mm.evaluation.coco import CocoMetric

        if name == "stock":
            from mmdet.evaluation import CocoMetric  # type: ignore[no-redef]
        self.metric_class = CocoMetric
        ids = range(max(1, round(_IMAGES * settings.scale**2)))
        annotations, self.samples = zip(*map(_image, ids), strict=True)
        size = {"height": _HEIGHT, "width": _WIDTH}
        truth = {
            "info": {},
            "images": [{"id": index, "file_name": f"{index}.jpg", **size} for index in ids],
            "annotations": [annotation for own in annotations for annotation in own],
            "categories": [{"id": n + 1, "name": name} for n, name in enumerate(_CLASSES)],
        }
        self.text = json.dumps(truth)

    def run(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "truth.json")
            path.write_text(self.text)
            metric = self.metric_class(ann_file=str(path), metric=["bbox", "segm"])
            metric.dataset_meta = {"classes": _CLASSES}
            metric.process(None, self.samples)
            self.scores = metric.evaluate(len(self.samples))

    def output(self) -> dict[str, np.ndarray]:
        """To the three decimals that mmdet reports."""
        kinds = ["", "_50", "_75", "_s", "_m", "_l"]
        keys = [f"coco/{metric}_mAP{kind}" for metric in ("bbox", "segm") for kind in kinds]
        return {"scores": np.array([round(self.scores.get(key, -1), 3) for key in keys])}
