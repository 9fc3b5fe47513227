"""Repairs to mmdet's and mmcv's box and mask code."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from swin_mm.openmmlab.compiled_ops import upcast

_OPENCV_CHANNELS = 128


@wrapt.when_imported("mmdet.models.task_modules.coders.delta_xywh_bbox_coder")
def _decode_boxes_in_float32(module: ModuleType) -> None:
    """Under autocast, anchors and deltas arrive in half precision: 1029 becomes 1032."""
    wrapt.wrap_function_wrapper(module, "DeltaXYWHBBoxCoder.decode", _in_float32)


@wrapt.when_imported("mmcv.ops.nms")
def _suppress_in_float32(module: ModuleType) -> None:
    """`batched_nms` adds class offsets in the boxes' dtype, and mixes it with the scores'."""
    wrapt.wrap_function_wrapper(module, "batched_nms", _in_float32)


@wrapt.when_imported("mmcv.ops.multi_scale_deform_attn")
def _sample_in_float32(module: ModuleType) -> None:
    """On a GPU the places take the values' dtype, and bfloat16 has 128 steps from 0.5 to 1."""
    wrapt.wrap_function_wrapper(module, "MultiScaleDeformableAttnFunction.forward", _in_float32)


@wrapt.when_imported("mmdet.models.roi_heads.roi_extractors.single_level_roi_extractor")
def _pool_in_float32(module: ModuleType) -> None:
    """The extractor casts RoIs to the features' dtype, so half precision moves them."""

    @wrapt.patch_function_wrapper(module, "SingleRoIExtractor.forward")
    def forward(stock: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
        features = args[0] if args else kwargs.pop("feats")
        # Contiguous, too: our backbones give channels-last maps, and a real mmcv may be at work.
        pooled = stock([upcast(level).contiguous() for level in features], *args[1:], **kwargs)
        return pooled.to(features[0].dtype)


@wrapt.when_imported("mmdet.structures.mask.structures")
def _warp_many_masks(module: ModuleType) -> None:
    """Masks are warped as the channels of one image, and OpenCV takes 128 at most."""

    def in_groups(stock: Callable, masks: Any, args: tuple, kwargs: dict) -> Any:
        if len(masks) <= _OPENCV_CHANNELS:
            return stock(*args, **kwargs)
        groups = (masks[i : i + _OPENCV_CHANNELS] for i in range(0, len(masks), _OPENCV_CHANNELS))
        return masks.cat([getattr(group, stock.__name__)(*args, **kwargs) for group in groups])

    for warp in ("translate", "shear", "rotate"):
        wrapt.wrap_function_wrapper(module, f"BitmapMasks.{warp}", in_groups)


def _in_float32(stock: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
    return stock(*map(upcast, args), **{key: upcast(value) for key, value in kwargs.items()})
