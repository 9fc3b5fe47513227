"""The names and the dataset's own ids of a model's classes."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_mm import weights
from swin_mm.config_parts import scored_dataset
from swin_mm.errors import UserError
from swin_mm.models.family import family_of

# COCO numbered 90 categories and labelled 80.
COCO_IDS = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_ADE20K_START = ["wall", "building", "sky", "floor", "tree"]


def describe_classes(config: Config, checkpoint: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The checkpoint's `dataset_meta`, with `classes` and `class_ids` filled in if need be.

    The config's heads are sized to the checkpoint's classes, so that a short model name also
    serves for a file that someone fine-tuned.
    """
    meta = weights.dataset_meta(checkpoint)
    family = family_of(config)
    configured = family.classes
    count = family.count_classes(checkpoint["state_dict"]) or configured
    if count != configured:
        family.set_classes(count)

    if not meta.get("classes") or count not in (None, len(meta["classes"])):
        fallback = _config_meta(config)
        if not fallback.get("classes") or count not in (None, len(fallback["classes"])):
            raise UserError(
                f"{name} predicts {count} classes, but names {len(meta.get('classes', ()))}, and "
                f"the config's dataset names {len(fallback.get('classes', ()))}. Give --model a "
                "config with the names, in label order, in test_dataloader.dataset.metainfo."
            )
        meta = fallback
    if meta.get("class_ids") is None:
        find = _label_values if family.task == "semantic" else _category_ids
        meta["class_ids"] = find(meta, config)
    if len(meta["class_ids"]) != len(meta["classes"]):
        raise UserError(f"{name} has damaged class ids. Get the file again.")
    return meta


def _config_meta(config: Config) -> dict[str, Any]:
    """The metainfo of the config's test dataset, without opening any data."""
    dataset = scored_dataset(config)
    meta = dict(dataset.get("metainfo") or {})
    if dataset.get("classes"):
        meta["classes"] = dataset["classes"]
    if not meta.get("classes"):
        meta = getattr(_dataset_class(config), "METAINFO", {}) | meta
    return weights.dataset_meta({"meta": {"dataset_meta": meta}})


def _dataset_class(config: Config) -> type | None:
    kind = scored_dataset(config).get("type")
    if not isinstance(kind, str):
        return kind
    if not re.fullmatch(r"(mmdet\.|mmseg\.)?\w+", kind):
        return None  # the registry would import any other dotted name
    return import_module(f"{family_of(config).scope}.registry").DATASETS.get(kind)


def _spelt_alike(names: Sequence[str]) -> list[str]:
    return [name.replace("_", " ").strip().casefold() for name in names]


def _category_ids(meta: Mapping[str, Any], config: Config) -> list[int]:
    """COCO's ids for COCO's classes, else those in the config's annotation file, else 1, 2, ..."""
    names = _spelt_alike(meta["classes"])
    if len(names) == len(COCO_IDS):
        from mmdet.evaluation import get_classes

        if names == _spelt_alike(get_classes("coco")):
            return COCO_IDS
    dataset = scored_dataset(config)
    file = Path(dataset.get("data_root") or "", dataset.get("ann_file") or "")
    if file.suffix == ".json" and file.is_file():
        try:
            ids = {
                entry["name"]: entry["id"] for entry in json.loads(file.read_bytes())["categories"]
            }
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"The config's {file} is no COCO annotation file. Correct ann_file."
            ) from error
        if ids.keys() >= set(meta["classes"]):
            return [ids[name] for name in meta["classes"]]
    return list(range(1, len(names) + 1))


def _label_values(meta: Mapping[str, Any], config: Config) -> list[int]:
    """The values in the dataset's label maps: one more than the label where 0 means "ignore"."""
    names, shifted = _spelt_alike(meta["classes"]), meta.get("reduce_zero_label")
    if shifted is None and len(names) == 150 and names[:5] == _ADE20K_START:
        shifted = True
    # The config speaks for the checkpoint only if both are about the same classes.
    if shifted is None and names == _spelt_alike(_config_meta(config).get("classes", ())):
        dataset, kind = scored_dataset(config), _dataset_class(config)
        default = kind and signature(kind).parameters.get("reduce_zero_label")
        shifted = dataset.get("reduce_zero_label", default and default.default is True)
    return [label + bool(shifted) for label in range(len(names))]
