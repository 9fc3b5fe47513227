"""The data sections of a config, pointed at a folder that `swin_mm.data` reads."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from mmengine.config import Config

from swin_mm.data import DatasetInfo
from swin_mm.models import family_of

Step = dict[str, Any]

_LOAD_IMAGE = dict(type="swin_mm.LoadImage")
_TTA_RATIOS = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)
_BEST_METRIC = {"instance": "coco/segm_mAP", "box": "coco/bbox_mAP", "semantic": "mIoU"}


def use_data(
    config: Config,
    data: DatasetInfo,
    options: Mapping[str, Any],
    *,
    resize: Step,
    augment: list[Step],
    batch_size: int,
) -> None:
    """Train on `data` through `augment`, and validate and test on it through `resize`."""
    task = family_of(config).task
    labels, pack = _labels_and_packing(task)
    train = [_LOAD_IMAGE, labels, *augment, pack]
    config.train_dataloader = _loader(task, data, "train", data.classes, options, train) | dict(
        batch_size=batch_size, sampler=dict(type="DefaultSampler", shuffle=True)
    )
    if task != "semantic":  # wide and tall images in one batch would be padded to a square
        config.train_dataloader.batch_sampler = dict(type="AspectRatioBatchSampler")
    val = [_LOAD_IMAGE, resize, labels, pack]
    config.val_dataloader = _loader(task, data, "val", data.classes, options, val)
    config.val_evaluator, config.best_metric = _evaluator(data), _BEST_METRIC[task]
    if task == "semantic":
        _use_tta(config, resize, mirror=any(step["type"] == "RandomFlip" for step in augment))
    use_test_data(config, data, "val", data.classes, options, [resize])


def use_test_data(
    config: Config,
    data: DatasetInfo,
    split: str,
    classes: Sequence[str],
    options: Mapping[str, Any],
    steps: list[Step],
) -> None:
    """Test on a split of `data`. `steps` are those between loading and packing."""
    task = family_of(config).task
    labels, pack = _labels_and_packing(task)
    config.test_pipeline = pipeline = [_LOAD_IMAGE, *steps, pack]
    if task == "semantic":  # a detector's metric takes its labels from the dataset
        pipeline = [_LOAD_IMAGE, *steps, labels, pack]
        if tta := config.get("tta_pipeline"):
            tta[0], tta[-1].transforms[-2] = _LOAD_IMAGE, [labels]
    config.test_dataloader = _loader(task, data, split, classes, options, pipeline)
    config.test_dataloader.dataset.test_mode = True
    config.test_dataloader.num_workers = 2  # mmseg's own test.py needs a number
    config.test_evaluator = _evaluator(data)


def _use_tta(config: Config, resize: Step, mirror: bool) -> None:
    """The published protocol: six multiples of the test size, each also mirrored."""
    labels, pack = _labels_and_packing("semantic")
    resizes = [
        resize | {"scale": tuple(int(side * ratio) for side in resize["scale"])}
        for ratio in _TTA_RATIOS
    ]
    flips = [dict(type="RandomFlip", prob=prob) for prob in ([0.0, 1.0] if mirror else [0.0])]
    config.tta_model = dict(type="SegTTAModel")
    config.tta_pipeline = [
        _LOAD_IMAGE,
        dict(type="TestTimeAug", transforms=[resizes, flips, [labels], [pack]]),
    ]


def _labels_and_packing(task: str) -> tuple[Step, Step]:
    if task == "semantic":
        return dict(type="swin_mm.LoadLabelMap"), dict(type="PackSegInputs")
    labels = dict(type="LoadAnnotations", with_bbox=True, with_mask=task == "instance")
    return labels, dict(type="PackDetInputs")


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
        data_root=str(data.root),
        split=split,
        classes=list(classes),
        options=dict(options),
        pipeline=deepcopy(pipeline),
    )
    sampler = dict(type="DefaultSampler", shuffle=False)
    return dict(batch_size=1, num_workers=None, sampler=sampler, dataset=dataset)


def _evaluator(data: DatasetInfo) -> dict[str, Any]:
    if data.task == "semantic":
        return dict(type="swin_mm.IoUMetric")
    return dict(
        type="swin_mm.CocoMetric", metric=["bbox", "segm"] if data.task == "instance" else ["bbox"]
    )
