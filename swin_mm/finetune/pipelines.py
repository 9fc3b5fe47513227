"""The data sections of a config, pointed at a folder that `swin_mm.data` reads."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from mmengine.config import Config

from swin_mm.data import DatasetInfo
from swin_mm.finetune.scale import Scale, Step
from swin_mm.models import family_of

_TTA_RATIOS = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)
_BEST_METRIC = {"instance": "coco/segm_mAP", "box": "coco/bbox_mAP", "semantic": "mIoU"}


def use_data(
    config: Config,
    data: DatasetInfo,
    options: Mapping[str, Any],
    *,
    scale: Scale,
    bands: Mapping[str, Any] | None,
    strength: float,
    halves: bool,
    flips: list[Step],
    batch_size: int,
) -> None:
    """Train on `data` with augmentation of a `strength` from 0 to 1; validate and test on it.

    With `halves`, a detector also sees mosaics of four images at about half their size.
    """
    task, reading = family_of(config).task, dict(bands=bands) if bands else {}
    load, (labels, pack) = dict(type="swin_mm.LoadImage", **reading), _labels_and_packing(task)
    crop = dict(type="swin_mm.LoadCrop", size=scale.size, zoom=scale.zoom, **reading)
    if task == "semantic":
        spread = round(1.15 + 0.6 * strength, 2)
        ratios = dict(ratio_range=(round(1 / spread, 2), spread))
        train = [crop | ratios]
        if not scale.tile:
            jitter = dict(type="RandomResize", scale=scale.limits, **ratios, keep_ratio=True)
            varied = dict(type="RandomCrop", crop_size=(scale.size,) * 2, cat_max_ratio=0.75)
            train = [load, labels, jitter, varied]
        # Bands keep their absolute values.
        train += [dict(type="PhotoMetricDistortion")] * (strength >= 0.5 and not bands)
    else:
        crop["with_mask"] = task == "instance"
        ratios = dict(ratio_range=(round(0.9 - 0.35 * strength, 2), round(1.1 + 0.6 * strength, 2)))
        train = [crop | ratios | (dict(mosaic=0.85) if halves else {})]
    loader = _loader(task, data, "train", data.classes, options, [*train, *flips, pack])
    config.train_dataloader = loader | dict(
        batch_size=batch_size, sampler=dict(type="DefaultSampler", shuffle=True)
    )
    if scale.tile:
        config.train_dataloader.dataset.tile = scale.tile
    elif task != "semantic":  # wide and tall images in one batch would be padded to a square
        config.train_dataloader.batch_sampler = dict(type="AspectRatioBatchSampler")

    config.tile, config.tta_model, config.tta_pipeline = scale.tile, None, None
    if task == "semantic" and not scale.tile:
        _use_tta(config, load, scale.steps[0], flip=bool(flips))
    use_test_data(config, data, "val", data.classes, options, [load, *scale.steps])
    pipeline = config.test_dataloader.dataset.pipeline
    config.val_dataloader = _loader(task, data, "val", data.classes, options, pipeline)
    config.val_evaluator, config.best_metric = _evaluator(data), _BEST_METRIC[task]
    is_whole = task == "semantic" and not scale.tile
    config.val_loss = True if is_whole else dict(pipeline=[crop, pack])
    config.val_cfg = config.get("val_cfg") or dict(type="ValLoop")
    if "val" not in data.splits:
        config.val_dataloader = config.val_evaluator = config.val_cfg = None


def use_test_data(
    config: Config,
    data: DatasetInfo,
    split: str,
    classes: Sequence[str],
    options: Mapping[str, Any],
    steps: list[Step],
) -> None:
    """Test on a split of `data`. `steps` load and resize an image."""
    task = family_of(config).task
    labels, pack = _labels_and_packing(task)
    config.test_pipeline = pipeline = [*steps, pack]
    if task == "semantic":  # a detector's metric takes its labels from the dataset
        pipeline = [*steps, labels, pack]
        if tta := config.get("tta_pipeline"):
            tta[0], tta[-1].transforms[-2] = steps[0], [labels]
    config.test_dataloader = _loader(task, data, split, classes, options, pipeline)
    config.test_dataloader.dataset.test_mode = True
    config.test_dataloader.num_workers = 2  # mmseg's own test.py needs a number
    config.test_evaluator = _evaluator(data)


def _use_tta(config: Config, load: Step, resize: Step, flip: bool) -> None:
    """The published protocol: six multiples of the test size, each also flipped."""
    labels, pack = _labels_and_packing("semantic")
    resizes = [
        resize | {"scale": tuple(int(side * ratio) for side in resize["scale"])}
        for ratio in _TTA_RATIOS
    ]
    flips = [dict(type="RandomFlip", prob=prob) for prob in ([0.0, 1.0] if flip else [0.0])]
    config.tta_model = dict(type="SegTTAModel")
    config.tta_pipeline = [
        load,
        dict(type="TestTimeAug", transforms=[resizes, flips, [labels], [pack]]),
    ]


def _labels_and_packing(task: str) -> tuple[Step, Step]:
    if task == "semantic":
        return dict(type="swin_mm.LoadLabelMap"), dict(type="PackSegInputs")
    return {}, dict(type="PackDetInputs")


def _loader(
    task: str,
    data: DatasetInfo,
    split: str,
    classes: Sequence[str],
    options: Mapping[str, Any],
    pipeline: list[Step],
) -> dict[str, Any]:
    dataset = dict(
        type="swin_mm.SemanticDataset" if task == "semantic" else "swin_mm.InstanceDataset",
        data_root=data.place,
        split=split,
        classes=list(classes),
        options=dict(options),
        pipeline=deepcopy(pipeline),
    )
    if task == "semantic" and data.format == "masks" and not data.has_class_masks:
        dataset["options"] = {**options, "mask_values": "objects"}
    sampler = dict(type="DefaultSampler", shuffle=False)
    return dict(batch_size=1, num_workers=None, sampler=sampler, dataset=dataset)


def _evaluator(data: DatasetInfo) -> dict[str, Any]:
    if data.task == "semantic":
        return dict(type="swin_mm.IoUMetric")
    return dict(
        type="swin_mm.CocoMetric", metric=["bbox", "segm"] if data.task == "instance" else ["bbox"]
    )
