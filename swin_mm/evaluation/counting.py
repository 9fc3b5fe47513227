"""What a detector's results mean at one threshold: F1, counts and the worst images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_mm.data import geometry

WORST_IMAGES, DISPUTED_IMAGES = 6, 10


@dataclass
class ScoredImage:
    id: Any
    path: str | None
    region: Sequence[int] | None  # of that file, if it is not all of it
    size: geometry.Size
    truth: list[dict[str, Any]] | None  # mmdet's instances; None where `ann_file` has them
    boxes: np.ndarray  # (N, 4) xyxy
    labels: np.ndarray
    scores: dict[str, np.ndarray]  # by metric
    masks: list[geometry.Rle] | None


def region_of(instance: Mapping[str, Any], size: geometry.Size) -> geometry.Rle:
    return geometry.to_rle(instance.get("mask") or geometry.box_polygon(instance["bbox"]), size)


def count_objects(
    diagnostics: Mapping[str, Any],
    metric: str,
    images: list[ScoredImage],
    classes: int,
    threshold: float | None,
) -> dict[str, Any]:
    """The report's details, from matches at IoU 0.5. By default, at the threshold of best F1."""
    scores = np.concatenate([image.scores[metric] for image in images])
    labels = np.concatenate([image.labels for image in images])
    owner = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
    hit, counted = np.zeros((2, len(scores)), bool)
    counted[np.fromiter(diagnostics["dt_status"], int) - 1] = True  # not on a crowd
    hit[np.fromiter(diagnostics["dt_match"], int) - 1] = True
    objects = [[o for o in image.truth or () if not o.get("ignore_flag")] for image in images]
    wanted = np.zeros((len(images), classes))
    for row, own in zip(wanted, objects, strict=True):
        np.add.at(row, [o["bbox_label"] for o in own if metric == "bbox" or "mask" in o], 1)

    best = _best_threshold(scores, hit, counted, wanted.sum())
    threshold = threshold or best or 0.3
    hits, made = np.zeros((2, len(images), classes))
    for table, chosen in ((hits, hit), (made, counted)):
        np.add.at(table, (owner, labels), chosen & (scores >= threshold))
    errors = (made + wanted - 2 * hits).sum(axis=1)
    f1 = 1 - errors / np.maximum((made + wanted).sum(axis=1), 1)
    worst = [
        _pictured(images[n], objects[n], metric, threshold) | {"index": n, "score": float(f1[n])}
        for n in np.lexsort([-errors, f1])[:WORST_IMAGES].tolist()
    ]
    per_class = [
        {
            "labelled": int(true.sum()),
            "found": int(found.sum()),
            "error": float(abs(found - true).mean()),  # in an image
            "F1": 2 * right.sum() / total if (total := true.sum() + found.sum()) else None,
        }
        for true, found, right in zip(wanted.T, made.T, hits.T, strict=True)
    ]
    # An object that is found with a low score is hard, not disputed.
    sure = counted & ~hit & (scores >= threshold)
    unlabelled, weight = (np.bincount(owner, x, len(images)) for x in (sure, sure * scores))
    unseen = wanted.sum(axis=1) - np.bincount(owner, hit, len(images))
    doubts = (weight + unseen) / np.sqrt(wanted.sum(axis=1) + 1)
    disputed = [
        {"path": images[n].path, "doubt": _in_words(unlabelled[n], unseen[n])}
        for n in np.argsort(-doubts, kind="stable")[:DISPUTED_IMAGES]
        if doubts[n]
    ]
    thresholds = {"best_threshold": best, "threshold": threshold}
    return thresholds | {"counts": per_class, "worst": worst, "disputed": disputed}


def _in_words(unlabelled: float, unseen: float) -> str:
    counts = {"found with no label": unlabelled, "labelled and not found at any score": unseen}
    return "; ".join(f"{count:.0f} {kind}" for kind, count in counts.items() if count)


def _best_threshold(
    scores: np.ndarray, hit: np.ndarray, counted: np.ndarray, wanted: float
) -> float | None:
    """Halfway from the last score that the best F1 takes to the first that it leaves."""
    if not hit.any():
        return None
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order], 0.9 * scores.min())
    f1 = hit[order].cumsum() / (counted[order].cumsum() + wanted)
    last = np.where(ranked[:-1] > ranked[1:], f1, 0).argmax()  # no threshold parts equal scores
    return float(ranked[last : last + 2].mean())


def _pictured(
    image: ScoredImage, truth: list[dict[str, Any]], metric: str, threshold: float
) -> dict[str, Any]:
    kept = np.flatnonzero(image.scores[metric] >= threshold)
    return {
        "path": image.path,
        "region": image.region,
        "threshold": threshold,
        "truth": {
            "boxes": [list(map(float, o["bbox"])) for o in truth],
            "labels": [int(o["bbox_label"]) for o in truth],
            "masks": [region_of(o, image.size) for o in truth] if metric == "segm" else None,
        },
        "prediction": {
            "boxes": image.boxes[kept].tolist(),
            "labels": image.labels[kept].tolist(),
            "scores": image.scores[metric][kept].tolist(),
            "masks": [image.masks[i] for i in kept] if image.masks else None,
        },
    }
