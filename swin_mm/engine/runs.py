"""Finished runs, read from their work directories: their settings, and a comparison."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from swin_mm.config_parts import datasets_in, each, type_name
from swin_mm.engine.workdir import saved_config
from swin_mm.errors import UserError, some
from swin_mm.printout import Printout, printable, table
from swin_mm.weights.stored_config import parse_config

_OTHER_KEYS = 12  # of the config, beyond which a comparison only names them
_RECIPE = "model", "optim_wrapper", "param_scheduler", "train_dataloader"


def _config_of(folder: Path) -> dict[str, Any]:
    with suppress(ValueError, SyntaxError):
        if path := saved_config(folder):
            return parse_config(path.read_text("utf-8"))
    return {}


def settings_of(folder: Path) -> dict[str, Any]:
    """The main ones, with no full path, since a report is passed around."""
    if not (config := _config_of(folder)):
        return {}
    model, loader = config.get("model") or {}, config.get("train_dataloader") or {}
    backbone, loop = model.get("backbone") or {}, config.get("train_cfg") or {}
    dataset: Any = next(iter(datasets_in(loader)), {})
    steps = {type_name(step): step for step in dataset.get("pipeline", ())}
    optimizer = (config.get("optim_wrapper") or {}).get("optimizer") or {}
    start = config.get("load_from") or (backbone.get("init_cfg") or {}).get("checkpoint")
    crop = steps.get("LoadCrop", {}).get("size") or steps.get("RandomCrop", {}).get("crop_size")
    flips = steps.get("RandomFlip")
    shape = (backbone.get("embed_dims", ""), "-".join(map(str, backbone.get("depths", ()))))
    settings = {
        "model": type_name(model),
        "backbone": " ".join(map(str, (type_name(backbone), *shape))).strip(),
        "weights": "/".join(Path(start).parts[-2:]) if start else "none",
        "data": " + ".join(Path(root).name for root in each(dataset.get("data_root"))),
        "epochs": loop.get("max_epochs"),
        "iterations": loop.get("max_iters"),
        "size": crop and max(each(crop)),
        "tile": config.get("tile") or "off",
        "images a step": config.get("effective_batch_size") or loader.get("batch_size"),
        "optimiser": type_name(optimizer),
        "learning rate": optimizer.get("lr"),
        "flip": ("all" if "direction" in flips else "horizontal") if flips else "none",
        "amp": bool(config.get("amp")),
        "seed": (config.get("randomness") or {}).get("seed"),
    }
    return {name: value for name, value in settings.items() if value not in (None, "")}


def compare(*runs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Printout:
    """Work directories side by side: the settings that differ, the scores and the times."""
    given = [p for run in runs for p in ([run] if isinstance(run, str | os.PathLike) else run)]
    folders = [Path(path).parent if Path(path).is_file() else Path(path) for path in given]
    if not folders:
        raise UserError("give the work directories of the runs to compare")
    found = list(map(_read, folders))
    names = [Path(os.path.abspath(folder)).name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    notes = []

    def rows(part: str, differing: bool = False) -> list[list[str]]:
        keys = dict.fromkeys(key for run in found for key in run[part])
        every = [[key, *(_cell(run[part].get(key)) for run in found)] for key in keys]
        return [row for row in every if not differing or len(set(row[1:])) > 1]

    others = rows("config", True)
    if len(others) > _OTHER_KEYS:
        notes.append(f"The configs differ in {some([row[0] for row in others])}.")
    if len({run["scored"].get("digest") for run in found}) > 1:
        notes.append(
            "They were scored on different images or labels, so the scores do not compare."
        )
    elif not all(run["scored"] for run in found):
        notes.append("They do not record what they were scored on; `swin-mm test` does.")
    times = [run["seconds"] and str(timedelta(seconds=round(run["seconds"]))) for run in found]
    sections = [
        [["", *names], *rows("settings", True), *others * (len(others) <= _OTHER_KEYS)],
        [*rows("scores"), *([f"  {name}", *cells] for name, *cells in rows("classes"))],
        [
            ["scored images", *(_cell(run["scored"].get("images")) for run in found)],
            ["training time", *map(_cell, times)],
        ],
    ]
    lines = table([row for rows in sections for row in (*rows, [""] * (len(found) + 1))])
    public = [{k: v for k, v in run.items() if k != "config"} for run in found]
    data = {"runs": dict(zip(names, public, strict=True)), "notes": notes}
    return Printout(data, printable([*lines, *notes]).rstrip())


def _read(folder: Path) -> dict[str, Any]:
    def load(name: str) -> Any:
        path = folder / f"{name}.json"
        return json.loads(path.read_bytes()) if path.is_file() else {}

    if not (folder / "metrics.json").is_file():
        raise UserError(f"{folder} has no metrics.json. Give the work directory of a scored run")
    try:
        details, config = load("details"), _config_of(folder)
        tables, score = details.get("per_class") or [], "IoU"
        if isinstance(tables, dict):
            kind = list(tables)[-1]
            tables, score = [{f"{kind} AP": row["mAP"]} for row in tables[kind]], f"{kind} AP"
        classes = zip(details.get("classes", ()), tables, strict=False)
        return {
            "settings": settings_of(folder),
            "config": dict(_flat({key: config.get(key) for key in _RECIPE})) if config else {},
            "scores": dict(load("metrics")),
            "classes": {f"{name} {score}": row.get(score) for name, row in classes},
            "scored": dict(load("scored")),
            "seconds": load("time").get("seconds"),
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{folder} has a damaged result file ({error})") from None


def _flat(part: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(part, list | tuple) and any(isinstance(item, Mapping) for item in part):
        part = dict(enumerate(part))
    if isinstance(part, Mapping):
        for key, value in part.items():
            yield from _flat(value, f"{path}.{key}")
    else:
        yield path[1:], part


def _cell(value: Any) -> str:
    text = "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:10]}…{text[-29:]}"
