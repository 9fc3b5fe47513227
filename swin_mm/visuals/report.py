"""report.html: one self-contained page made from a work directory's JSON files."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from swin_mm.errors import UserError
from swin_mm.files import atomic_write
from swin_mm.palette import class_colours
from swin_mm.visuals.overlay import draw_instances, draw_label_map
from swin_mm.visuals.thumbnails import Thumbnail

_MATRIX_CLASSES = 30  # a larger confusion matrix shows its most frequent classes
_KINDS = {"bbox": "box", "segm": "mask"}
_PLOTTED = {"coco/bbox_mAP": "box AP", "coco/segm_mAP": "mask AP", "mIoU": "mIoU", "mAcc": "mAcc"}
_AP_COLUMNS = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")


def write_report(folder: Path, title: str, settings: dict[str, Any]) -> Path:
    """Write `folder`/report.html from whichever of metrics, history and details.json exist."""
    metrics, history, details = (_read(folder, name) for name in ("metrics", "history", "details"))
    page: dict[str, Any] = dict(
        title=title, charts=_history_charts(history), scores=metrics, digits=3, settings=settings
    )
    if scored := _read(folder, "scored"):  # a report is passed around, so it gives no full path
        names = {key: scored[key].split(" + ") for key in ("checkpoint", "data")}
        page["scored"] = scored | {
            key: " + ".join(Path(path).name for path in paths) for key, paths in names.items()
        }
    if details:
        details.setdefault("palette", class_colours(len(details["classes"])).tolist())
        semantic = details["task"] == "semantic"
        page |= _semantic(details) if semantic else _detection(details, metrics)
        page["colours"] = [f"#{bytes(c).hex()}" for c in details["palette"]]
        disputed = details.get("disputed", ())
        page["disputed"] = [(Path(one["path"] or "").name, one["doubt"]) for one in disputed]
        page["worst"] = [_comparison(entry, details) for entry in details["worst"]]
    # Autoescaping keeps class and file names text; none of them enters a chart.
    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    path = folder / "report.html"
    with atomic_write(path) as file:
        file.write(pages.get_template("report.html").render(page).encode(errors="replace"))
    return path


def _read(folder: Path, name: str) -> dict[str, Any]:
    path = folder / f"{name}.json"
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _embed(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _chart(x_label: str, y_label: str, lines: list[tuple[Any, Any, dict]], **limits: Any) -> str:
    figure = Figure(figsize=(5.2, 3.4), layout="constrained")
    axes = figure.subplots()
    for x, y, style in lines:
        axes.plot(x, y, **style)
    axes.set(xlabel=x_label, ylabel=y_label, **limits)
    axes.grid(alpha=0.3)
    if any("label" in style for _, _, style in lines):
        axes.legend()
    figure.savefig(file := io.BytesIO(), format="svg")
    return _embed(file.getvalue(), "svg+xml")


def _history_charts(history: dict[str, Any]) -> dict[str, str]:
    train, val = history.get("train"), history.get("val", [])
    if not train:
        return {}

    # Entries count whole epochs, and a loss is drawn at each step.
    steps = max(entry["iter"] / entry["epoch"] for entry in train)

    def line(entries: list[dict], key: str, **style: Any) -> list[tuple[Any, Any, dict]]:
        known = [entry for entry in entries if entry.get(key) is not None]
        epochs = [entry["iter"] / steps for entry in known]
        return [(epochs, [entry[key] for entry in known], style)] if known else []

    losses = line(train, "loss", label="training", linewidth=1)
    losses += line(val, "loss", label="validation", marker="o")
    charts = {"Loss": _chart("epoch", "loss", losses, ylim=(0, None))}
    if scores := [
        one for key, name in _PLOTTED.items() for one in line(val, key, label=name, marker="o")
    ]:
        charts["Validation score"] = _chart(
            "epoch", "score", scores, xlim=(0, None), ylim=(0, None)
        )
    return charts


def _detection(details: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    kinds, colours = details["per_class"], np.divide(details["palette"], 255)
    keys = [f"coco/{kind}_{column}" for kind in kinds for column in _AP_COLUMNS]
    curves = {
        f"Precision and recall of {_KINDS[kind]} predictions at IoU 0.5": _chart(
            "recall",
            "precision",
            [
                (details["recall"], curve, {"color": colours[i]})
                for i, curve in enumerate(own)
                if curve
            ],
            xlim=(0, 1),
            ylim=(0, 1.02),
        )
        for kind, own in details["curves"].items()
    }
    return dict(
        scores=dict.fromkeys(keys) | metrics,
        curves=curves,
        columns=[
            "objects",
            *(f"{_KINDS[kind]} {c[1:].replace('_', ' ')}" for kind in kinds for c in _AP_COLUMNS),
        ],
        rows=[
            (name, count, [table[label].get(c) for table in kinds.values() for c in _AP_COLUMNS])
            for label, (name, count) in enumerate(
                zip(details["classes"], details["instances"], strict=True)
            )
        ],
        worst_score="F1",
        threshold=details.get("threshold"),
        counts=list(zip(details["classes"], details.get("counts", ()), strict=False)),
    )


def _semantic(details: dict[str, Any]) -> dict[str, Any]:
    classes, pixels = details["classes"], np.array(details["pixels"])
    columns = list(details["per_class"][0])
    shown = np.sort(np.argsort(-pixels, kind="stable")[:_MATRIX_CLASSES])
    shares = np.array(details["confusion"]) / np.maximum(pixels, 1)[:, None]
    return dict(
        digits=2,
        columns=["pixels", *columns],
        rows=[
            (name, count, [scores[column] for column in columns])
            for name, count, scores in zip(classes, pixels, details["per_class"], strict=True)
        ],
        matrix=[(classes[row], shares[row, shown].tolist()) for row in shown],
        worst_score="mIoU",
    )


def _comparison(entry: dict[str, Any], details: dict[str, Any]) -> dict[str, Any]:
    """One image with its labels and with its predictions."""
    result = dict(name=Path(entry["path"] or "").name, score=entry["score"], pictures=[])
    try:
        small = Thumbnail(entry["path"] or "", entry.get("region"))
    except UserError:  # the scores stand even if the image has gone
        return result
    for side in (entry["truth"], entry["prediction"]):
        if details["task"] == "semantic":
            labels = np.array(Image.open(io.BytesIO(base64.b64decode(side))))
            picture = draw_label_map(
                small.pixels, labels, details["classes"], palette=details["palette"]
            )
        else:
            picture = draw_instances(
                small.pixels,
                small.boxes(side["boxes"]),
                side["labels"],
                details["classes"],
                masks=small.masks(side["masks"] or ()) or None,
                scores=side.get("scores"),
                palette=details["palette"],
            )
        picture.save(file := io.BytesIO(), "JPEG", quality=88)
        result["pictures"].append(_embed(file.getvalue(), "jpeg"))
    return result
