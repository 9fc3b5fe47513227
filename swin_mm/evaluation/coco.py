"""COCO's box and mask AP, with the numbers of pycocotools at the speed of hotcoco."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from swin_mm.data import geometry
from swin_mm.data.class_names import clean_name
from swin_mm.data.formats.coco import read_ground_truth
from swin_mm.errors import UserError, some
from swin_mm.evaluation.counting import ScoredImage, count_objects, region_of
from swin_mm.log import warn
from swin_mm.ops.masks import encode_mask
from swin_mm.ops.rle import crop_of
from swin_mm.registry import METRICS

# Each score's IoU threshold (None for all of them) and range of areas.
_SCORES = {
    "mAP": (None, 0),
    "mAP_50": (0.5, 0),
    "mAP_75": (0.75, 0),
    "mAP_s": (None, 1),
    "mAP_m": (None, 2),
    "mAP_l": (None, 3),
}


@METRICS.register_module()
class CocoMetric(BaseMetric):
    """mmdet's `CocoMetric`, with classes matched by name and no cap on detections by default.

    Ground truth comes from `ann_file`, or else from `swin_mm.InstanceDataset`. A score with
    nothing to measure is left out. After `evaluate`, `details` holds what a report needs.
    """

    default_prefix = "coco"
    min_score: float | None = None  # at which `details` counts; by default, that of the best F1

    def __init__(
        self,
        ann_file: str | None = None,
        metric: str | Sequence[str] = "bbox",
        max_dets: int | None = None,
        classwise: bool = False,
        iou_thrs: float | Sequence[float] | None = None,
        format_only: bool = False,
        outfile_prefix: str | None = None,
        crowds: str | None = None,
        backend_args: None = None,
        collect_device: str = "cpu",
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device=collect_device, prefix=prefix)
        self.metrics = [metric] if isinstance(metric, str) else list(metric)
        if backend_args or not {*self.metrics} <= {"bbox", "segm"}:
            raise UserError(
                "swin_mm.CocoMetric scores 'bbox' and 'segm' from local files. "
                "Use mmdet's CocoMetric for proposals or backend_args."
            )
        if format_only and not outfile_prefix:
            raise UserError("format_only saves results without scoring them: set outfile_prefix.")
        self.ann_file, self.max_dets, self.classwise = ann_file, max_dets, classwise
        self.format_only, self.outfile_prefix = format_only, outfile_prefix
        self.thresholds = np.ravel(np.linspace(0.5, 0.95, 10) if iou_thrs is None else iou_thrs)
        self.file = read_ground_truth(Path(ann_file), crowds) if ann_file else None
        self.details: dict[str, Any] = {}

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            if self.file is None and "instances" not in sample:
                raise UserError("swin_mm.CocoMetric needs ann_file, or swin_mm.InstanceDataset.")
            if self.file and sample["img_id"] not in self.file[1]:
                raise UserError(
                    f"{self.ann_file} has no image with id {sample['img_id']}. "
                    "Give the evaluator the ann_file of its dataset."
                )
            found = sample["pred_instances"]
            if "segm" in self.metrics and "masks" not in found and len(found["labels"]):
                raise UserError(
                    "The model predicts no masks. Set the evaluator's metric to 'bbox'."
                )
            scores = {"bbox": found["scores"], "segm": found.get("mask_scores", found["scores"])}
            wants_masks = "masks" in found and ("segm" in self.metrics or self.outfile_prefix)
            self.results.append(
                ScoredImage(
                    sample["img_id"],
                    sample.get("img_path"),
                    sample.get("region"),
                    tuple(sample["ori_shape"][:2]),
                    None if self.file else sample["instances"],
                    _numpy(found["bboxes"]).reshape(-1, 4),
                    found["labels"].cpu().numpy(),
                    {metric: _numpy(values) for metric, values in scores.items()},
                    _encode(found["masks"]) if wants_masks else None,
                )
            )

    def compute_metrics(self, results: list[ScoredImage]) -> dict[str, float]:
        classes = list(self.dataset_meta["classes"])
        # Ties in score fall to the lower image id, as in pycocotools.
        order = sorted(range(len(results)), key=lambda index: results[index].id)
        images = [results[index] for index in order]
        if any(image.labels.max(initial=0) >= len(classes) for image in images):
            raise UserError(
                f"The model predicts more than the dataset's {len(classes)} classes. "
                "Set its num_classes to that, or give the dataset the model's classes."
            )
        ids = self.dataset_meta.get("class_ids") or range(len(classes))
        if self.file:
            ids = self._take_truth_from_file(classes, images)
        if self.outfile_prefix:
            _save(self.outfile_prefix, images, ids)
        if self.format_only:
            return {}

        objects = [o for image in images for o in image.truth or () if not o.get("ignore_flag")]
        metrics = [m for m in self.metrics if m == "bbox" or any("mask" in o for o in objects)]
        counts = np.bincount([o["bbox_label"] for o in objects], minlength=len(classes))
        self.details = {
            "task": "instance" if "segm" in metrics else "box",
            "classes": classes,
            "instances": counts.tolist(),
            "recall": np.linspace(0, 1, 101).tolist(),
            "per_class": {},
            "curves": {},
            "worst": [],
        }
        scores: dict[str, float | None] = {}
        for metric in metrics if objects else ():
            evaluation = self._evaluate(metric, images, len(classes))
            # (IoU, recall, class, area), with -1 where there is no ground truth
            precision = np.asarray((evaluation.eval or {})["precision"])[..., -1]
            per_class = [self._means(precision[:, :, label]) for label in range(len(classes))]
            self.details["per_class"][metric] = per_class
            self.details["curves"][metric] = [
                curve.tolist() if curve[0] > -1 else None for curve in precision[0, :, :, 0].T
            ]
            if self.classwise:
                pairs = zip(classes, per_class, strict=True)
                scores |= {f"{name}_precision": own["mAP"] for name, own in pairs}
            scores |= {f"{metric}_{key}": value for key, value in self._means(precision).items()}
            if metric == metrics[-1]:
                matches = evaluation.image_diagnostics()
                self.details |= count_objects(matches, metric, images, len(classes), self.min_score)
                for entry in self.details["worst"]:
                    entry["index"] = order[entry["index"]]
        return {key: float(np.round(v, 3)) for key, v in scores.items() if v is not None}

    def _take_truth_from_file(self, classes: list[str], images: list[ScoredImage]) -> list[Any]:
        """Give each image its instances, and return the file's id for each of `classes`."""
        assert self.file is not None
        ids, shapes = self.file
        names = list(map(clean_name, classes))
        if unknown := [name for name in names if name not in ids]:
            raise UserError(
                f"{self.ann_file} has no class named {some(unknown)}. Its classes are "
                f"{some(list(ids))}. Correct the classes in the dataset's metainfo."
            )
        if names != [name for name in ids if name in names]:
            message = (
                f"{self.ann_file} lists the classes in another order than the config. They are "
                "matched by name here, but mmdet's CocoDataset trains in its file's order."
            )
            warn(message)
        labels = {i: names.index(name) for i, name in enumerate(ids) if name in names}
        for image in images:
            image.truth = [
                {"bbox": box, "bbox_label": labels[s.label], "ignore_flag": s.crowd, "area": s.area}
                | ({"mask": s.mask} if s.mask else {})
                for s in shapes[image.id]
                if s.label in labels and (box := s.box or (s.mask and geometry.extent(s.mask)))
            ]
        return [ids[name] for name in names]

    def _evaluate(
        self, metric: str, images: list[ScoredImage], class_count: int
    ) -> hotcoco.COCOeval:
        """Match and accumulate. Images are numbered from 1 in order, and labels serve as ids."""
        objects = [(n, o) for n, image in enumerate(images, 1) for o in image.truth or ()]
        boxes = _xywh(np.array([o["bbox"] for _, o in objects], float))
        is_segm = metric == "segm"
        regions = [region_of(o, images[n - 1].size) for n, o in objects] if is_segm else None
        truth = hotcoco.COCO.from_arrays(
            [{"id": n, "height": i.size[0], "width": i.size[1]} for n, i in enumerate(images, 1)],
            [{"id": label, "name": str(label)} for label in range(class_count)],
            [n for n, _ in objects],
            [o["bbox_label"] for _, o in objects],
            boxes,
            area=[
                o.get("area") or geometry.mask_area(region_of(o, size), size)
                for n, o in objects
                for size in [images[n - 1].size]
            ],
            iscrowd=[
                bool(o.get("ignore_flag")) or (is_segm and "mask" not in o) for _, o in objects
            ],
            segmentation=regions,  # type: ignore[arg-type]
        )
        counts = [len(image.labels) for image in images]
        rows = np.column_stack(
            [
                np.repeat(np.arange(1, len(images) + 1), counts),
                _xywh(np.concatenate([image.boxes for image in images])),
                np.concatenate([image.scores[metric] for image in images]),
                np.concatenate([image.labels for image in images]),
            ]
        )
        masks: Any = [mask for image in images for mask in image.masks or ()] if is_segm else None
        found = truth.load_res(rows, segmentation=masks)
        if masks:  # a predicted mask is small, medium or large by its own area, not its box's
            found.update_anns(ids=np.arange(1, len(rows) + 1), area=hotcoco.mask.area(masks))
        evaluation = hotcoco.COCOeval(truth, found, metric)
        evaluation.params.max_dets = [self.max_dets or max(*counts, 1)]
        evaluation.params.iou_thrs = self.thresholds.tolist()
        evaluation.evaluate()
        evaluation.accumulate()
        return evaluation

    def _means(self, precision: np.ndarray) -> dict[str, float | None]:
        means = {}
        for key, (threshold, area) in _SCORES.items():
            rows = slice(None) if threshold is None else np.isclose(self.thresholds, threshold)
            values = precision[..., area][rows]
            values = values[values > -1]
            means[key] = float(values.mean()) if values.size else None
        return means


def _numpy(values: torch.Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def _xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _encode(masks: torch.Tensor | Sequence[geometry.Rle]) -> list[geometry.Rle]:
    if isinstance(masks, torch.Tensor):
        return [encode_mask(crop_of(mask), mask.shape) for mask in masks.bool().cpu().numpy()]
    return list(map(geometry.with_text, masks))


def _save(prefix: str, images: list[ScoredImage], ids: Sequence[Any]) -> None:
    """Write `<prefix>.bbox.json` and `<prefix>.segm.json` as COCO results."""
    Path(f"{prefix}.").parent.mkdir(parents=True, exist_ok=True)
    for metric in ("bbox", "segm") if any(i.masks is not None for i in images) else ("bbox",):
        entries = [
            {
                "image_id": image.id,
                "bbox": box,
                "score": float(image.scores[metric][n]),
                "category_id": ids[image.labels[n]],
            }
            | ({"segmentation": image.masks[n]} if metric == "segm" and image.masks else {})
            for image in images
            for n, box in enumerate(_xywh(image.boxes).tolist())
        ]
        Path(f"{prefix}.{metric}.json").write_text(json.dumps(entries))
