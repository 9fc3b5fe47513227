"""mmengine datasets over any folder that `read_dataset` understands, and their loading steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from swin_mm.config_parts import each
from swin_mm.data.bands import for_model
from swin_mm.data.class_names import clean_name
from swin_mm.data.crops import epoch_of_cells, relabel
from swin_mm.data.geometry import inside
from swin_mm.data.hold_out import SplitRecord
from swin_mm.data.images import read_pixels
from swin_mm.data.info import EVERY_CLASS, DatasetInfo, Sample
from swin_mm.data.reading import Places, folders_of, read_dataset
from swin_mm.errors import UserError, some
from swin_mm.log import warn
from swin_mm.registry import DATASETS, TRANSFORMS


class _FolderDataset(BaseDataset):
    """One split of one or more folders. `classes` are the model's, in label order, matched by name.

    With `tile`, an item is a square of about that side, so that an epoch covers the images' area.
    Our runner passes the `record` of a run that it resumes or scores.
    """

    def __init__(
        self,
        data_root: Places,
        split: str,
        pipeline: Sequence[Any] = (),
        classes: Sequence[str] | None = None,
        options: Mapping[str, Any] | None = None,
        test_mode: bool = False,
        record: SplitRecord | None = None,
        tile: int | None = None,
        **base_options: Any,
    ) -> None:
        metainfo = dict(base_options.pop("metainfo", None) or {})
        classes = metainfo.get("classes") if classes is None else classes
        names = [classes] if isinstance(classes, str) else list(classes or ())
        self.with_masks, self.split, self.tile = _loads_masks(pipeline), split, tile
        self._reading: dict[str, Any] = {"record": record, **(options or {})}
        self.folders = folders_of(data_root)
        if names and self._task() == "semantic" and not self.folders[1:]:  # it names the values
            self._reading.setdefault("mask_values", "classes")
        is_lazy = base_options.pop("lazy_init", False)  # the inferencers want only the names
        super().__init__(
            data_root=str(self.folders[0]),
            pipeline=list(pipeline),
            metainfo=metainfo | {"classes": tuple(names)},
            test_mode=test_mode,
            lazy_init=is_lazy and bool(names),
            **base_options,
        )

    def _read(self) -> list[Sample]:
        description = read_dataset(self.folders, self._task(), **self._reading)
        if self._task() == "instance" and description.task == "box":
            raise UserError(
                f"The pipeline loads masks, but {self.data_root} has only boxes. Remove the mask "
                "head and with_mask, or set options=dict(box_only='fill') to use boxes as masks."
            )
        samples = samples_of(description, self.split)
        names = self._metainfo["classes"] or tuple(description.classes)
        self.labels = match_classes(description, names, self.test_mode)
        self.description, self._reading = replace(description, splits={}), {}

        own = {label: index for index, label in self.labels.items()}
        spare = max(description.class_ids, default=0) + 1
        ids = [description.class_ids[own[i]] if i in own else spare + i for i in range(len(names))]
        self._metainfo |= {"classes": names, "class_ids": ids}
        if description.palette and len(own) == len(names):
            palette = [description.palette[own[i]] for i in range(len(names))]
            self._metainfo.setdefault("palette", palette)
        return samples

    def _task(self) -> str:
        raise NotImplementedError

    def load_data_list(self) -> list[dict[str, Any]]:
        samples = self._read()
        ids = [sample.image_id for sample in samples]
        has_ids = None not in ids and len(set(ids)) == len(ids)
        items = [
            {"sample": sample, "img_id": sample.image_id if has_ids else index}
            for index, sample in enumerate(samples)
        ]
        if not self.tile:
            return items
        cells = epoch_of_cells(samples, self.tile)
        return [items[index] | {"sample": near, "cell": cell} for index, cell, near in cells]

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        sample = info["sample"]
        info["region"] = sample.part and sample.part[0]
        return info | {"img_path": str(sample.path), "width": sample.width, "height": sample.height}

    def prepare_data(self, idx: int) -> Any:
        def draw_item() -> dict[str, Any]:  # for mosaics
            return self.get_data_info(np.random.randint(len(self)))

        data = self.pipeline(self.get_data_info(idx) | {"draw_item": draw_item})
        if data and "data_samples" in data:
            facts = self._for_metric(BaseDataset.get_data_info(self, idx)["sample"])
            for data_sample in each(data["data_samples"]):
                data_sample.set_metainfo(facts)
        return data

    def _for_metric(self, sample: Sample) -> dict[str, Any]:
        """What it needs, whatever the pipeline loads or drops."""
        return {"region": sample.part and sample.part[0]}


@DATASETS.register_module()
class InstanceDataset(_FolderDataset):
    """Objects, in the form that mmdet's `LoadAnnotations` takes. Images without any are kept."""

    def _task(self) -> str:
        return "instance" if self.with_masks else "box"

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        info["instances"] = self._instances(info.pop("sample"), self.with_masks)
        return info

    def get_cat_ids(self, idx: int) -> list[int]:
        instances = self.get_data_info(idx)["instances"]
        return [instance["bbox_label"] for instance in instances if not instance["ignore_flag"]]

    def _for_metric(self, sample: Sample) -> dict[str, Any]:
        return super()._for_metric(sample) | {"instances": self._instances(sample, False)}

    def _instances(self, sample: Sample, with_masks: bool) -> list[dict[str, Any]]:
        instances = []
        for instance in sample.instances:
            mask = instance.region if with_masks else instance.mask
            is_ignored = instance.crowd or (with_masks and not instance.mask)
            entry = {
                "bbox": list(instance.box),
                "area": instance.area,
                "ignore_flag": int(is_ignored),
            }
            if mask:
                entry["mask"] = mask
            if instance.label == EVERY_CLASS:
                labels = list(range(len(self._metainfo["classes"])))
                instances += [
                    entry | {"bbox_label": n} for n in labels[: 1 if with_masks else None]
                ]
            elif instance.label in self.labels:
                instances.append(entry | {"bbox_label": self.labels[instance.label]})
        return instances


@DATASETS.register_module()
class SemanticDataset(_FolderDataset):
    """A class for each pixel, from mask files or from objects; `LoadLabelMap` reads it."""

    def _task(self) -> str:
        return "semantic"

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        return info | {
            "seg_map_path": str(info["sample"].mask_path or ""),
            "seg_fields": [],
            "reduce_zero_label": False,
            "description": self.description,
            "labels": self.labels,
        }


@TRANSFORMS.register_module()
class LoadImage:
    """`LoadImageFromFile`'s keys and BGR order. `bands` are as in `bands.for_model`."""

    def __init__(self, bands: Mapping[str, Any] | None = None) -> None:
        self.bands = bands

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        image = for_model(read_pixels(results["img_path"]), self.bands)
        if region := results.get("region"):
            image = inside(image, region).copy()
        results.update(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])
        return results


@TRANSFORMS.register_module()
class LoadLabelMap:
    """mmseg's `LoadAnnotations` for a `SemanticDataset`."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        if "description" not in results:
            raise UserError("swin_mm.LoadLabelMap needs swin_mm.SemanticDataset as its dataset.")
        label_map = results.pop("description").label_map(results.pop("sample"))
        results["gt_seg_map"] = relabel(label_map, results.pop("labels"))
        results["seg_fields"].append("gt_seg_map")
        return results


def match_classes(
    description: DatasetInfo, names: Sequence[str], test_mode: bool
) -> dict[int, int]:
    """The model's label for each of the data's labels that it has."""
    model = {clean_name(name): label for label, name in enumerate(names)}
    if len(model) < len(names):
        raise UserError(f"The model's classes repeat a name: {some(names)}. Rename one.")
    if description.positions and not model.keys() >= set(description.classes):
        return _match_positions(description, description.positions, len(names))

    labels = {i: model[name] for i, name in enumerate(description.classes) if name in model}
    unknown = [name for name in model if name not in description.classes]
    extra = [name for name in description.classes if name not in model]
    # Scoring on data that has only some of the model's classes is no mistake.
    if unknown and (extra or not test_mode):
        raise UserError(
            f"{description.root} has no class named {some(unknown)}. Its classes are "
            f"{some(extra + [name for name in description.classes if name in model])}. "
            "Correct the model's classes, or use the data that it was made for."
        )
    if extra:
        message = f"The model has no class for {some(extra)}: those labels are left out."
        warn(message)
    return labels


def _match_positions(description: DatasetInfo, positions: list[int], count: int) -> dict[int, int]:
    """Where the data names no class, value n is the model's class n."""
    for samples in description.splits.values():
        for sample in samples:
            if strays := [label for label in sample.labels if positions[label] >= count]:
                raise UserError(
                    f"{description.name(sample.mask_path or sample.path)} has label "
                    f"{description.class_ids[strays[0]]}, but the model has {count} classes, "
                    "numbered from 0. Correct the file, or name the classes with --class-names."
                )
    return {label: position for label, position in enumerate(positions) if position < count}


def samples_of(description: DatasetInfo, split: str) -> list[Sample]:
    if split == "all":
        return list({s.path: s for s in description.samples}.values())
    if split not in description.splits:
        raise UserError(
            f"{description.root} has no {split} split. "
            f"Choose {', '.join(description.splits)} or all."
        )
    return description.splits[split]


def _loads_masks(step: Any) -> bool:
    """Whether a pipeline, or any pipeline nested in it, has a step with `with_mask=True`."""
    if isinstance(step, Mapping):
        return bool(step.get("with_mask")) or any(map(_loads_masks, step.values()))
    if isinstance(step, list | tuple):
        return any(map(_loads_masks, step))
    return bool(getattr(step, "with_mask", False))
