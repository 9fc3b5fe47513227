"""The fine-tuning recipe: a model's config rewritten for one dataset. See docs/fine-tuning.md."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.config import Config

from swin_mm import weights
from swin_mm.data import Description, Sample
from swin_mm.errors import UserError
from swin_mm.training.flips import flip_steps
from swin_mm.training.pipelines import Step, use_data

_GROUP_NORM = dict(type="GN", num_groups=32)
# What the published recipes hold beside the sections that are rewritten here.
_OUTDATED = (
    *("effective_batch_size", "auto_scale_lr", "dataset_type", "data_root", "backend_args"),
    *("crop_size", "img_ratios", "train_pipeline", "data_preprocessor", "norm_cfg"),
    "backbone_norm_cfg",
)


def fine_tune(
    config: Config,
    data: Description,
    options: Mapping[str, Any],
    *,
    start: Mapping[str, Any] | None,
    epochs: int | None,
    size: int | None,
    batch_size: int,
    step_size: int,
    flip: str | None,
) -> None:
    """Rewrite `config` for `data`. `start` is the whole model that training starts from, if any.

    A process takes `batch_size` images at a time, and an optimiser step `step_size` in all.
    """
    images = data.splits["train"]
    steps_per_epoch = math.ceil(len(images) / step_size)
    epochs = epochs or int(np.clip(round(3000 / steps_per_epoch), 12, 100))
    # Strong augmentation slows learning, and pays only once images are seen many times.
    strength = min(1.0, epochs / 30)

    for key in _OUTDATED:
        config.pop(key, None)
    adapt = _adapt_segmentor if data.task == "semantic" else _adapt_detector
    resize, augment = adapt(config.model, data, start, size, strength)
    augment += flip_steps(data, flip)
    use_data(config, data, options, resize=resize, augment=augment, batch_size=batch_size)
    if "drop_path_rate" in config.model.backbone:
        config.model.backbone.drop_path_rate = round(0.2 * strength, 3)

    _set_schedule(config, epochs * steps_per_epoch, step_size)
    if step_size != batch_size:
        config.effective_batch_size = step_size
    # Validate about ten times, and for at most about a quarter of the time.
    interval = max(math.ceil(epochs / 10), math.ceil(2 * len(data.splits["val"]) / len(images)))
    config.train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=epochs, val_interval=interval)
    config.log_processor = dict(by_epoch=True)
    config.default_hooks = dict(config.get("default_hooks", {})) | dict(
        checkpoint=dict(type="CheckpointHook", interval=interval),
        logger=dict(type="LoggerHook", interval=min(50, steps_per_epoch)),
    )
    config.runner_type, config.val_loss = "swin_mm.Runner", True


def _set_schedule(config: Config, steps: int, batch_size: int) -> None:
    """The optimiser, a warm-up and a decay to zero. Longer runs take smaller steps."""
    semantic = bool(config.model.get("decode_head"))
    rate, backbone = 6e-4, 0.25
    if not (config.get("load_from") or config.model.backbone.get("init_cfg")):
        # From random weights, UPerNet is unstable at that rate; the detectors are not.
        rate, backbone = (1.4e-4, 0.5) if semantic else (rate, 1.0)
    rate *= math.sqrt(min(batch_size, 16) / 2) * min(1.0, (200 / steps) ** 0.25)
    parts: dict[str, dict] = {"backbone": dict(lr_mult=backbone)}
    # Adam moves a weight by about the learning rate a step. At the common rate, a short run
    # ends before a per-pixel classifier can give confident logits.
    if semantic:
        parts["conv_seg"] = dict(lr_mult=10.0)
    elif config.model.roi_head.get("mask_head"):
        parts["conv_logits"] = dict(lr_mult=5.0)
    optimizer = "AdamW"
    if not config.get("load_from"):  # fresh heads; the longest key wins, so not their last layers
        optimizer, parts["_head"] = "swin_mm.MuonAdamW", dict(muon=3.0)
        if not semantic:
            parts["neck"] = dict(muon=3.0)
            parts |= {key: dict(muon=0.0) for key in ("rpn_cls", "rpn_reg", "fc_cls", "fc_reg")}
    config.optim_wrapper = dict(
        type="OptimWrapper",
        constructor="swin_mm.NoDecayConstructor",
        optimizer=dict(
            type=optimizer, lr=float(f"{rate:.2g}"), betas=(0.9, 0.95), weight_decay=0.05
        ),
        paramwise_cfg=dict(custom_keys=parts),
        clip_grad=dict(max_norm=1.0),
    )
    power = 1.0 if semantic else 0.5  # detectors need the rate for longer
    warm_up = int(np.clip(steps // 12, 2, 500))
    config.param_scheduler = [
        dict(type="LinearLR", start_factor=1 / warm_up, by_epoch=False, end=warm_up),
        dict(type="PolyLR", power=power, by_epoch=False),  # ends with the run
    ]


def _use_group_norm(part: dict, name: str, start: Mapping[str, Any] | None) -> None:
    """Fresh layers get GroupNorm, which suits small batches; trained ones stay as they are."""
    keys = [key for key in (start or {}).get("state_dict", ()) if name in key]
    if not keys or any(".gn." in key for key in keys):
        width = part.get("conv_out_channels") or part["out_channels"]
        part["norm_cfg"] = _GROUP_NORM | dict(num_groups=math.gcd(32, max(width // 2, 1)))


def _each(part: Any) -> list:
    return part if isinstance(part, list) else [part] if part else []


def _default_size(sides: list[int], largest: int) -> int:
    """The images' own size, so that nothing is enlarged in vain."""
    return int(np.clip(round(float(np.median(sides)) / 32) * 32, 256, largest))


def _adapt_segmentor(
    model: Any,
    data: Description,
    start: Mapping[str, Any] | None,
    size: int | None,
    strength: float,
) -> tuple[Step, list[Step]]:
    short_sides = [min(image.width, image.height) for image in data.splits["train"]]
    size = size or _default_size(short_sides, 512)
    # Crops are taken from images at up to 1.5 times their side: thin objects need the pixels.
    short = int(np.clip(np.median(short_sides), size, 1.5 * size))
    model.data_preprocessor.size = (size, size)

    # mIoU counts every class alike, so rare classes weigh more.
    pixels = np.array(data.counts("train"), float)
    rarity = np.maximum(pixels / pixels.sum(), 1e-3 / len(pixels)) ** -0.5
    rarity = np.minimum(rarity, 10 * rarity.min())
    class_weight = (rarity * pixels.sum() / (rarity @ pixels)).round(3).tolist()
    for name in ("decode_head", "auxiliary_head"):
        for head in _each(model.get(name)):
            head.num_classes = len(data.classes)
            for loss in _each(head.get("loss_decode")):
                if loss.type == "CrossEntropyLoss":
                    loss.update(class_weight=class_weight, avg_non_ignore=True)

    scale, spread = (4 * short, short), round(1.15 + 0.6 * strength, 2)
    augment = [
        dict(
            type="RandomResize",
            scale=scale,
            ratio_range=(round(1 / spread, 2), spread),
            keep_ratio=True,
        ),
        dict(type="RandomCrop", crop_size=(size, size), cat_max_ratio=0.75),
    ]
    if strength >= 0.5:
        augment.append(dict(type="PhotoMetricDistortion"))
    return dict(type="Resize", scale=scale, keep_ratio=True), augment


def _adapt_detector(
    model: Any,
    data: Description,
    start: Mapping[str, Any] | None,
    size: int | None,
    strength: float,
) -> tuple[Step, list[Step]]:
    if not (model.get("rpn_head") and model.get("roi_head")):
        raise UserError("--data derives a recipe for Mask R-CNN, Cascade R-CNN and UPerNet only")
    images, roi_head = data.splits["train"], model.roi_head
    size = size or _default_size([max(image.width, image.height) for image in images], 1024)
    if data.task == "box":
        roi_head.update(mask_roi_extractor=None, mask_head=None)

    _use_group_norm(model.neck, "neck", start)
    for head in _each(roi_head.get("mask_head")):
        head.num_classes = len(data.classes)
        _use_group_norm(head, "mask_head", start)
    for head in _each(roi_head.bbox_head):
        head.update(num_classes=len(data.classes), reg_decoded_bbox=True)
        head.loss_bbox = dict(type="GIoULoss", loss_weight=10.0)
        if head.get("norm_cfg"):
            _use_group_norm(head, "bbox_head", start)

    anchors = model.rpn_head.anchor_generator
    if start is None:
        anchors.scales = _anchor_scales(images, size)
    elif stored := weights.stored_config(start):  # a trained RPN is tied to its anchors
        anchors.update(stored["model"].get("rpn_head", {}).get("anchor_generator", {}))

    # Caps follow the data, so that crowded images lose nothing.
    most = max(len(image.objects) for split in data.splits.values() for image in split)
    usual = float(np.mean([len(image.objects) for image in images]))
    if any(
        i.crowd or (data.task == "instance" and not i.mask) for m in images for i in m.instances
    ):
        for stage in [model.train_cfg.rpn, *_each(model.train_cfg.rcnn)]:
            stage.assigner.ignore_iof_thr = 0.5  # ignored regions are not background
    for stage in _each(model.train_cfg.rcnn):
        stage.sampler.num = int(np.clip(16 * usual, 128, 512))
    for proposals in (model.train_cfg.rpn_proposal, model.test_cfg.rpn):
        proposals.update(nms_pre=max(1000, 8 * most), max_per_img=max(300, 4 * most))
    model.test_cfg.rcnn.max_per_img = max(100, math.ceil(1.5 * most))

    scale, ratios = (size, size), (round(0.9 - 0.35 * strength, 2), round(1.1 + 0.6 * strength, 2))
    augment = [
        dict(type="RandomResize", scale=scale, ratio_range=ratios, keep_ratio=True),
        dict(type="RandomCrop", crop_size=scale, recompute_bbox=True, allow_negative_crop=True),
        dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1), keep_empty=False),
    ]
    return dict(type="Resize", scale=scale, keep_ratio=True), augment


def _anchor_scales(images: list[Sample], size: int) -> list[int]:
    """Two sizes a level: stride 4 must reach the small objects, and stride 64 the large."""
    sides = [
        math.sqrt((x2 - x1) * (y2 - y1)) * size / max(image.width, image.height)
        for image in images
        for x1, y1, x2, y2 in (instance.box for instance in image.objects)
    ]
    small, large = np.percentile(sides, [5, 95])
    low = int(np.clip(round(small / 4), 2, 8))
    return [low, int(np.clip(round(large / 64), math.ceil(1.4 * low), 12))]
