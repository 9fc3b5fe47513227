"""From mmdet's batches to a detector's `detect`, which takes one image and plain tensors."""

from collections.abc import Iterator
from typing import Any

from mmdet.structures import DetDataSample, SampleList
from torch import Tensor

from swin_mm.ops.precision import constant, upcast


def detect_each(
    detector: Any, inputs: Tensor, samples: SampleList
) -> Iterator[tuple[DetDataSample, tuple[Tensor, ...]]]:
    """Each sample, with what `detect` finds in its image."""
    for image, sample in zip(inputs.split(1), samples, strict=True):
        facts = sample.img_shape[:2], sample.scale_factor, detector.test_cfg.get("score_thr", 0)
        yield sample, detector.detect(image, *(constant(x, upcast(image)) for x in facts))
