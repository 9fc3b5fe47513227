"""One description of a dataset, whatever its format. All coordinates are the upright image's."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from swin_mm.data.geometry import Box, Mask, box_polygon, paint, painted_areas, unhidden
from swin_mm.data.mask_files import MaskCoding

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
    mask_orientation: int = 1  # the EXIF turn that lays the mask on the upright image
    pixels: dict[int, int] = field(default_factory=dict)  # of the mask file, by label
    image_id: int | None = None  # the annotation file's own
    fingerprint: int = 0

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
    is_stacked: bool = False  # whether an instance lies on top of those before it
    coding: MaskCoding | None = None  # how mask files hold labels
    # Where the data names no class: each label's place in a list of names given by a config.
    positions: list[int] | None = None

    def label_map(self, sample: Sample) -> np.ndarray:
        """The (H, W) uint8 labels of a semantic sample, with `IGNORE` for unlabelled pixels."""
        size = sample.height, sample.width
        if self.coding and sample.mask_path:
            return self.coding.load(sample.mask_path, sample.mask_orientation, size)
        return paint(self._layers(sample), size, self._background)

    def counts(self, split: str) -> list[int]:
        """Pixels (semantic) or objects of each class in a split."""
        samples, total = self.splits[split], Counter[int]()
        if self.task != "semantic":
            total.update(i.label for sample in samples for i in sample.instances if not i.crowd)
        else:
            for s in samples:
                size = s.height, s.width
                total.update(
                    s.pixels
                    if s.mask_path
                    else painted_areas(self._layers(s), size, self._background)
                )
        return [total[label] for label in range(len(self.classes))]

    @property
    def has_ignored_regions(self) -> bool:
        """Whether training meets crowds, or objects without the mask that it needs."""
        instances = (instance for sample in self.splits["train"] for instance in sample.instances)
        return any(one.crowd or (self.task == "instance" and not one.mask) for one in instances)

    def name(self, path: Path) -> str:
        """A file's name for messages."""
        return path.relative_to(self.root).as_posix() if self.root in path.parents else str(path)

    @property
    def _background(self) -> int:
        return self.classes.index("background")

    def _layers(self, sample: Sample) -> list[tuple[int, Mask]]:
        """Instances in painting order: as drawn, or unknown pixels first and then by size."""
        instances = sample.instances
        if not self.is_stacked:
            instances = sorted(instances, key=lambda instance: -instance.area)
        layers = [
            (i.label if i.mask and i.label != EVERY_CLASS else IGNORE, i.region) for i in instances
        ]
        if self.is_stacked:
            return unhidden(layers, (sample.height, sample.width))
        return sorted(layers, key=lambda layer: layer[0] != IGNORE)
