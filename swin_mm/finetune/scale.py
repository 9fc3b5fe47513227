"""The scale at which a model sees the images, and the augmentation that varies it."""

import math
from dataclasses import dataclass

import numpy as np

from swin_mm.data import DatasetInfo
from swin_mm.finetune.pipelines import Step


@dataclass(frozen=True)
class Scale:
    semantic: bool
    size: int  # the side of a training crop
    limits: tuple[int, int]  # of a resized image's longer and shorter side

    @property
    def resize(self) -> Step:
        return dict(type="Resize", scale=self.limits, keep_ratio=True)

    def objects(self, data: DatasetInfo) -> tuple[np.ndarray, float, int]:
        """The training objects' sides at this scale, and the usual and the most in an image."""
        images = data.splits["train"]
        sides = [
            math.sqrt((x2 - x1) * (y2 - y1)) * self.size / max(image.width, image.height)
            for image in images
            for x1, y1, x2, y2 in (instance.box for instance in image.objects)
        ]
        most = max(len(image.objects) for split in data.splits.values() for image in split)
        return np.array(sides), len(sides) / len(images), most

    def augmentation(self, strength: float) -> list[Step]:
        jitter = dict(type="RandomResize", scale=self.limits, keep_ratio=True)
        crop = dict(type="RandomCrop", crop_size=(self.size, self.size))
        if self.semantic:
            spread = round(1.15 + 0.6 * strength, 2)
            return [
                jitter | dict(ratio_range=(round(1 / spread, 2), spread)),
                crop | dict(cat_max_ratio=0.75),
                *[dict(type="PhotoMetricDistortion")] * (strength >= 0.5),
            ]
        ratios = round(0.9 - 0.35 * strength, 2), round(1.1 + 0.6 * strength, 2)
        return [
            jitter | dict(ratio_range=ratios),
            crop | dict(recompute_bbox=True, allow_negative_crop=True),
            dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1), keep_empty=False),
        ]


def choose_scale(data: DatasetInfo, size: int | None) -> Scale:
    images = data.splits["train"]
    if data.task != "semantic":
        size = size or _own_size([max(image.width, image.height) for image in images], 1024)
        return Scale(False, size, (size, size))
    short_sides = [min(image.width, image.height) for image in images]
    size = size or _own_size(short_sides, 512)
    # Crops are taken from images at up to 1.5 times their side: thin objects need the pixels.
    short = int(np.clip(np.median(short_sides), size, 1.5 * size))
    return Scale(True, size, (4 * short, short))


def _own_size(sides: list[int], largest: int) -> int:
    """The images' own size, so that nothing is enlarged in vain."""
    return int(np.clip(round(float(np.median(sides)) / 32) * 32, 256, largest))
