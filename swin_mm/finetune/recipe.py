"""The fine-tuning recipe: a model's config rewritten for one dataset. See docs/fine-tuning.md."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.config import Config

from swin_mm.data import DatasetInfo
from swin_mm.finetune.bands import fit_bands, keep_bands, use_bands
from swin_mm.finetune.earlier import scale_of
from swin_mm.finetune.flips import flip_steps
from swin_mm.finetune.pipelines import use_data
from swin_mm.finetune.scale import choose_scale
from swin_mm.inference.preprocessing import Pipeline
from swin_mm.models import family_of
from swin_mm.models.family import Plan, Rates

# What the published recipes hold beside the sections that are rewritten here.
_OUTDATED = (
    *("effective_batch_size", "auto_scale_lr", "dataset_type", "data_root", "backend_args"),
    *("crop_size", "img_ratios", "train_pipeline", "data_preprocessor", "norm_cfg"),
    "backbone_norm_cfg",
)


def fine_tune(
    config: Config,
    data: DatasetInfo,
    options: Mapping[str, Any],
    *,
    start: Mapping[str, Any] | None,
    epochs: int | None,
    size: int | None,
    tile: int | str | None,
    batch_size: int,
    step_size: int,
    flip: str | None,
) -> None:
    """Rewrite `config` for `data`. `start` is the whole model that training starts from, if any.

    A process takes `batch_size` images at a time, and an optimiser step `step_size` in all.
    """
    if earlier := config.pop("continues", None):
        bands, flip = keep_bands(data, Pipeline(config).bands), flip or earlier.flip
        scale = (None if size or tile else scale_of(config)) or choose_scale(data, size, tile)
    else:
        bands, scale = fit_bands(data), choose_scale(data, size, tile)
    items = scale.items(data.splits["train"])
    steps_per_epoch = math.ceil(items / step_size)
    epochs = epochs or int(np.clip(round(3000 / steps_per_epoch), 3 if scale.tile else 12, 100))
    # Strong augmentation slows learning, and pays only once images are seen many times.
    strength = min(1.0, epochs / 30)

    for key in _OUTDATED:
        config.pop(key, None)
    family = family_of(config)
    family.set_classes(len(data.classes))
    sides, usual, most = scale.objects(data)
    if halves := scale.can_halve(data, sides, usual):
        sides = np.concatenate([sides, sides / 2])
    family.adapt(Plan(data, start, scale.size, sides, usual, most, halves))
    use_bands(config.model, bands)
    settings: dict[str, Any] = dict(scale=scale, bands=bands, strength=strength, halves=halves)
    use_data(config, data, options, **settings, flips=flip_steps(data, flip), batch_size=batch_size)
    if "drop_path_rate" in config.model.backbone:
        config.model.backbone.drop_path_rate = round(0.2 * strength, 3)

    pretrained = config.get("load_from") or config.model.backbone.get("init_cfg")
    rates, steps = family.rates(bool(pretrained)), epochs * steps_per_epoch
    if earlier:  # a short run has no time to relearn what large steps would undo
        rates.rate *= min(1.0, steps / 200)
    _set_schedule(config, rates, steps, step_size)
    if step_size != batch_size:
        config.effective_batch_size = step_size
    # Validate about ten times, and for at most about a quarter of the time.
    validated = scale.items(data.splits.get("val", []))
    interval = max(math.ceil(epochs / 10), math.ceil(2 * validated / items))
    config.train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=epochs, val_interval=interval)
    config.log_processor = dict(by_epoch=True)
    config.default_hooks = dict(config.get("default_hooks", {})) | dict(
        checkpoint=dict(type="CheckpointHook", interval=interval),
        logger=dict(type="LoggerHook", interval=min(50, steps_per_epoch)),
    )
    config.runner_type, config.uncapped = "swin_mm.Runner", True


def _set_schedule(config: Config, rates: Rates, steps: int, batch_size: int) -> None:
    """The optimiser, a warm-up and a decay to zero. Longer runs take smaller steps."""
    rate = rates.rate * math.sqrt(min(batch_size, 16) / 2) * min(1.0, (200 / steps) ** 0.25)
    multiples = {"backbone": rates.backbone, **rates.multiples}
    parts: dict[str, dict] = {key: dict(lr_mult=value) for key, value in multiples.items()}
    optimizer = "AdamW"
    if rates.muon and not config.get("load_from"):
        optimizer = "swin_mm.MuonAdamW"
        parts |= {key: dict(muon=gain) for key, gain in rates.muon.items()}
    config.optim_wrapper = dict(
        type="OptimWrapper",
        constructor="swin_mm.NoDecayConstructor",
        optimizer=dict(
            type=optimizer, lr=float(f"{rate:.2g}"), betas=(0.9, 0.95), weight_decay=0.05
        ),
        paramwise_cfg=dict(custom_keys=parts),
        clip_grad=dict(max_norm=1.0),
    )
    warm_up = int(np.clip(steps // 12, 2, 500))
    config.param_scheduler = [
        dict(type="LinearLR", start_factor=1 / warm_up, by_epoch=False, end=warm_up),
        dict(type="PolyLR", power=rates.power, by_epoch=False),  # ends with the run
    ]
