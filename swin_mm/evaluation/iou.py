"""IoU and its relatives for label maps, from one confusion matrix."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine.evaluator import BaseMetric
from PIL import Image

from swin_mm.data import IGNORE
from swin_mm.data.signature import refuse_unsigned, save_signed
from swin_mm.errors import UserError
from swin_mm.evaluation.counting import DISPUTED_IMAGES, WORST_IMAGES
from swin_mm.log import warn
from swin_mm.registry import METRICS

_BORDER = 7  # pixels, within which labels and predictions seldom agree
_COLUMNS = {
    "mIoU": ("IoU", "Acc"),
    "mDice": ("Dice", "Acc"),
    "mFscore": ("Fscore", "Precision", "Recall"),
}


@METRICS.register_module()
class IoUMetric(BaseMetric):
    """mmseg's `IoUMetric`, in exact counts. A label that is no class is an error, not dropped."""

    def __init__(
        self,
        iou_metrics: str | Sequence[str] = ("mIoU",),
        ignore_index: int = IGNORE,
        output_dir: str | None = None,
        format_only: bool = False,
        keep_results: bool = False,  # passed, and unused, in mmseg's own test script too
        collect_device: str = "cpu",
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device=collect_device, prefix=prefix or "unset")
        self.prefix = prefix  # mmseg's keys have none, which mmengine would warn of
        metrics = [iou_metrics] if isinstance(iou_metrics, str) else iou_metrics
        if not set(metrics) <= _COLUMNS.keys():
            raise UserError(f"iou_metrics takes {', '.join(_COLUMNS)}, not {iou_metrics}.")
        if format_only and not output_dir:
            raise UserError("format_only saves predictions without scoring them: set output_dir.")
        self.columns = list(dict.fromkeys(name for metric in metrics for name in _COLUMNS[metric]))
        self.ignore_index, self.output_dir, self.format_only = ignore_index, output_dir, format_only
        self.details: dict[str, Any] = {}
        self._pictured: list[dict[str, Any]] = []  # this process's worst results so far

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        if not self.results:
            self._pictured.clear()
        for sample in data_samples:
            path, prediction = sample.get("img_path"), _label_map(sample["pred_sem_seg"])
            if self.output_dir:
                self._save(sample, prediction)
            if self.format_only:
                self.results.append({})
                continue
            truth = _label_map(sample["gt_sem_seg"])
            confusion = self._confusion(truth, prediction, sample.get("seg_map_path") or path)
            cells = np.flatnonzero(confusion)  # 150 classes make 22,500, nearly all empty
            score = _mean(_per_class(confusion)["IoU"])
            result = {"path": path, "region": sample.get("region"), "score": score}
            result |= {"cells": cells, "pixels": confusion.flat[cells]}
            self.results.append(result := result | self._dispute(truth, prediction))
            if score is None:
                continue
            # One spare place: a distributed sampler repeats an image to even out the ranks.
            ranked = sorted([*self._pictured, result], key=lambda result: result["score"])
            self._pictured = ranked[: WORST_IMAGES + 1]
            if len(ranked) > len(self._pictured):
                ranked[-1].pop("maps", None)
            if any(result is other for other in self._pictured):
                result["maps"] = {"truth": _encode(truth), "prediction": _encode(prediction)}

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        if self.format_only:
            return {}
        classes = list(self.dataset_meta["classes"])
        confusion = np.zeros((len(classes), len(classes)), np.int64)
        for result in results:
            confusion.flat[result["cells"]] += result["pixels"]
        every = _per_class(confusion)
        table = {name: every[name] for name in self.columns}
        shown = {name: every[name] for name in (*self.columns, "Dice")}
        disputed = sorted((r for r in results if r["disputed"]), key=lambda r: -r["disputed"])
        worst = sorted((r["score"], index) for index, r in enumerate(results) if "maps" in r)
        self.details = {
            "task": "semantic",
            "classes": classes,
            "pixels": confusion.sum(axis=1).tolist(),
            "per_class": [
                {name: _mean(values[[label]]) for name, values in shown.items()}
                for label in range(len(classes))
            ],
            "confusion": confusion.tolist(),
            "disputed": [
                {"path": r["path"], "doubt": r["doubt"]} for r in disputed[:DISPUTED_IMAGES]
            ],
            "worst": [
                {key: results[i][key] for key in ("path", "region", "score")}
                | {"index": i, **results[i]["maps"]}
                for _, i in worst[:WORST_IMAGES]
            ],
        }
        if not confusion.any():
            warn("Every pixel is unlabelled: there is no score.")
            return {}
        scores = {f"m{name}": _mean(values) for name, values in table.items()}
        scores = {"aAcc": 100 * confusion.trace() / confusion.sum(), **scores}
        return {key: float(np.round(v, 2)) for key, v in scores.items() if v is not None}

    def _dispute(self, truth: np.ndarray, prediction: np.ndarray) -> dict[str, Any]:
        """The share of an image in whole regions of disagreement, as against along borders."""
        wrong = ((truth != prediction) & (truth != self.ignore_index)).view(np.uint8)
        inner = cv2.morphologyEx(wrong, cv2.MORPH_OPEN, np.ones((_BORDER, _BORDER))).view(bool)
        if not inner.any():
            return {"disputed": 0}
        classes, share = self.dataset_meta["classes"], float(inner.mean())
        pairs = truth[inner].astype(np.int64) * len(classes) + prediction[inner]
        labelled, found = (classes[n] for n in divmod(np.bincount(pairs).argmax(), len(classes)))
        doubt = f"{share:.1%} of the image; most often labelled {labelled} and found to be {found}"
        return {"disputed": share, "doubt": doubt}

    def _confusion(self, truth: np.ndarray, prediction: np.ndarray, name: str | None) -> np.ndarray:
        """Pixels by true class (rows) and predicted class (columns)."""
        count = len(self.dataset_meta["classes"])
        if truth.shape != prediction.shape:
            raise UserError(
                f"The labels of {name} have shape {truth.shape} and its prediction "
                f"{prediction.shape}. Give the mask its image's size, and load it after Resize."
            )
        labelled = truth != self.ignore_index
        rows, columns = truth[labelled].astype(np.int64), prediction[labelled]
        for values, owner in ((rows, name), (columns, f"The prediction for {name}")):
            for value in (values.min(initial=0), values.max(initial=0)):
                if not 0 <= value < count:
                    raise UserError(
                        f"{owner} has label {value}, but the dataset's {count} classes are 0 to "
                        f"{count - 1}. Correct the file, or the classes of the dataset and model."
                    )
        return np.bincount(rows * count + columns, minlength=count**2).reshape(count, count)

    def _save(self, sample: dict[str, Any], prediction: np.ndarray) -> None:
        """Write a prediction in the dataset's own ids."""
        first = int(sample.get("reduce_zero_label", False))
        ids = self.dataset_meta.get("class_ids") or np.arange(len(self.dataset_meta["classes"]))
        path = Path(self.output_dir or "", f"{Path(sample['img_path']).stem}.png")
        refuse_unsigned(path, "output folder")
        save_signed(_picture(np.add(ids, first)[prediction]), path)


def _encode(labels: np.ndarray) -> str:
    file = io.BytesIO()
    _picture(labels).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def _picture(labels: np.ndarray) -> Image.Image:
    return Image.fromarray(labels.astype(np.uint8 if labels.max() < 256 else np.uint16))


def _label_map(pixel_data: dict[str, Any]) -> np.ndarray:
    labels = pixel_data["data"]  # (1, H, W); floats where one logit was thresholded
    labels = labels.long() if labels.is_floating_point() else labels
    return labels.reshape(labels.shape[-2:]).cpu().numpy()


def _per_class(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """Each class's scores in percent; NaN where a class has nothing to measure."""
    hits, true, made = 100 * confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    with np.errstate(invalid="ignore"):
        dice, recall = 2 * hits / (true + made), hits / true
        return {
            "IoU": hits / (true + made - confusion.diagonal()),
            "Acc": recall,
            "Dice": dice,
            "Fscore": dice,
            "Precision": hits / made,
            "Recall": recall,
        }


def _mean(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else None
