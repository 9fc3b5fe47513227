"""One description of a dataset, whatever its format. All coordinates are the upright image's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from swin_mm.data import geometry
from swin_mm.data.geometry import Box, Mask, Size, Window, box_polygon
from swin_mm.data.images import PHOTO, ImageInfo
from swin_mm.data.mask_files import MaskCoding
from swin_mm.ops.rle import MaskCrop, encode_mask

IGNORE = 255  # in a label map
EVERY_CLASS = -1  # the label of a region in which no class is scored


@dataclass(slots=True)
class Instance:
    label: int
    box: Box
    mask: Mask | None  # None if the file gives none, [] if it gives a bad one
    area: float
    crowd: bool = False  # a region that is neither trained nor scored

    @property
    def region(self) -> Mask:
        """The mask, or else the box as one."""
        return self.mask or box_polygon(self.box)


@dataclass(slots=True)
class Sample:
    path: Path
    width: int
    height: int
    instances: list[Instance] = field(default_factory=list)
    mask_path: Path | None = None
    coding: MaskCoding | None = None  # how that file holds labels
    mask_orientation: int = 1  # the EXIF turn that lays the mask on the upright image
    pixels: dict[int, int] = field(default_factory=dict)  # of the mask file, by label
    image_id: int | None = None  # the annotation file's own
    fingerprint: int = 0
    kind: tuple[int, str] = PHOTO  # the bands and their type
    part: tuple[Window, Size] | None = None  # where it lies in a larger image, and that one's size
    is_stacked: bool = False  # whether an instance lies on top of those before it
    is_predicted: bool = False  # whether its labels are a model's, unchanged

    @classmethod
    def of(cls, path: Path, info: ImageInfo) -> Sample:
        return cls(path, info.width, info.height, fingerprint=info.fingerprint, kind=info.kind)

    @property
    def size(self) -> Size:
        return self.height, self.width

    def cut(self, window: Window) -> Sample:
        """The part of a whole image inside `window`, with what it shows of each object."""
        left, top, right, bottom = window
        size, instances = (bottom - top, right - left), []
        for one in self.instances:
            box = np.clip(np.subtract(one.box, (left, top) * 2), 0, size[::-1] * 2).tolist()
            mask, area = one.mask, (box[2] - box[0]) * (box[3] - box[1])
            if area and mask:
                crop = geometry.crop(mask, self.size).within(window)
                box, mask, area = crop.box, encode_mask(crop, size), int(crop.pixels.sum())
            if area:
                instances.append(replace(one, box=tuple(box), mask=mask, area=area))
        sides = dict(height=size[0], width=size[1])
        return replace(self, **sides, instances=instances, part=(window, self.size))  # type: ignore[arg-type]

    @property
    def objects(self) -> list[Instance]:
        return [instance for instance in self.instances if not instance.crowd]

    @property
    def labels(self) -> set[int]:
        return {instance.label for instance in self.objects} | self.pixels.keys()


@dataclass
class DatasetInfo:
    """Readers share one description between callers: treat it as read-only."""

    root: Path
    format: str | None = None
    task: str | None = None  # "instance", "box" or "semantic"
    classes: list[str] = field(default_factory=list)
    class_ids: list[int] = field(default_factory=list)  # the dataset's own id for each label
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    error: str | None = None  # why training cannot start
    palette: list[tuple[int, int, int]] | None = None
    has_class_masks: bool = False
    folders: tuple[Path, ...] = ()  # where it joins several; `root` then lies above them all
    # Where the data names no class: each label's place in a list of names given by a config.
    positions: list[int] | None = None

    @property
    def place(self) -> str | list[str]:
        """The folder or folders, as a config names them."""
        return list(map(str, self.folders)) or str(self.root)

    @property
    def samples(self) -> Iterator[Sample]:
        return chain.from_iterable(self.splits.values())

    def label_map(self, sample: Sample, window: Window | None = None) -> np.ndarray:
        """The uint8 labels of a semantic sample or a window of it, `IGNORE` where it has none."""
        window = window or (0, 0, sample.width, sample.height)
        if sample.coding and sample.mask_path:
            own, size = sample.part or ((0, 0, sample.width, sample.height), sample.size)
            labels = sample.coding.load(sample.mask_path, sample.mask_orientation, size)
            return np.ascontiguousarray(geometry.inside(geometry.inside(labels, own), window))
        size = window[3] - window[1], window[2] - window[0]
        return geometry.paint(self._layers(sample, window), size, self.classes.index("background"))

    def count_pixels(self, sample: Sample) -> dict[int, int]:
        """The pixels of each label, from its `label_map`."""
        counts = np.array(Image.fromarray(self.label_map(sample)).histogram()[:IGNORE])
        return {label: int(counts[label]) for label in np.flatnonzero(counts).tolist()}

    def counts(self, split: str) -> list[int]:
        """Pixels (semantic) or objects of each class in a split."""
        samples, total = self.splits[split], Counter[int]()
        if self.task != "semantic":
            total.update(i.label for sample in samples for i in sample.instances if not i.crowd)
        else:
            for sample in samples:
                total.update(sample.pixels if sample.mask_path else self.count_pixels(sample))
        return [total[label] for label in range(len(self.classes))]

    @property
    def has_ignored_regions(self) -> bool:
        """Whether training meets crowds, or objects without the mask that it needs."""
        instances = (instance for sample in self.splits["train"] for instance in sample.instances)
        return any(one.crowd or (self.task == "instance" and not one.mask) for one in instances)

    def name(self, path: Path) -> str:
        """A file's name for messages."""
        return path.relative_to(self.root).as_posix() if self.root in path.parents else str(path)

    def _layers(self, sample: Sample, window: Window) -> list[tuple[int, MaskCrop]]:
        """Instances in painting order: as drawn, or unknown pixels first and then by size."""
        instances = sample.instances
        if not sample.is_stacked:
            instances = sorted(instances, key=lambda instance: -instance.area)
        labels = (i.label if i.mask and i.label != EVERY_CLASS else IGNORE for i in instances)
        crops = (geometry.crop(one.region, sample.size).within(window) for one in instances)
        layers = list(zip(labels, crops, strict=True))
        if sample.is_stacked:
            return geometry.unhidden(layers, (window[3] - window[1], window[2] - window[0]))
        return sorted(layers, key=lambda layer: layer[0] != IGNORE)
