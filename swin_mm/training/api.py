"""`swin_mm.make_config`, `swin_mm.train` and `swin_mm.test`: what the commands call."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_mm import catalog
from swin_mm.data import Description, SplitRecord, check_dataset, inspect_dataset
from swin_mm.errors import UserError
from swin_mm.files import digest
from swin_mm.inference.loading import ModelName, resolve
from swin_mm.log import warn
from swin_mm.openmmlab.config import load_config, task_of
from swin_mm.training.distributed import process_count
from swin_mm.training.evaluation import Scores
from swin_mm.training.launch import testing_runner, training_runner
from swin_mm.training.pipelines import use_test_data
from swin_mm.training.provenance import is_ours, record_of
from swin_mm.training.recipe import fine_tune
from swin_mm.training.workdir import saved_config
from swin_mm.weights import is_backbone_only, read_checkpoint

Options = Mapping[str, Any]
_SIZES = range(32, 8193)


@dataclass(frozen=True)
class Run:
    """A finished training run."""

    work_dir: Path
    checkpoint: Path  # the best one, or the last where nothing was validated
    metrics: Scores


def make_config(
    model: ModelName,
    data: str | Path | None = None,
    *,
    epochs: int | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    weights: str | Path | None = None,
    seed: int | None = None,
    flip: str | None = None,
    cfg_options: Options | None = None,
    data_options: Options | None = None,
    record: SplitRecord | None = None,
) -> Config:
    """The config that `train` runs: the model's own, or one derived for the folder `data`.

    Args:
        model: A short name from `swin-mm list`, a config file or a config.
        size: The longer image side for detection, the crop side for semantic segmentation.
        weights: A path, URL or Hugging Face id of a backbone or a whole model, 'published'
            or 'none'. By default, the config's: ImageNet weights.
        flip: 'none', 'horizontal' or 'all'. By default horizontal, if the classes allow it.
        cfg_options: Dotted config keys and their values. They have the last word.
        data_options: The fields of `swin_mm.data.ReadOptions`.
        record: The splits of a run that is to be resumed.
    """
    for flag, value in (("epochs", epochs), ("batch-size", batch_size)):
        if value is not None and value < 1:
            raise UserError(f"--{flag} must be at least 1, not {value}")
    if size is not None and size not in _SIZES:
        raise UserError(f"--size must be from {_SIZES[0]} to {_SIZES[-1]} pixels, not {size}")
    cfg_options, data_options = cfg_options or {}, data_options or {}
    # The recipe reads the model and its starting weights, so those options come first too.
    early = {
        key: value for key, value in cfg_options.items() if key.startswith(("model.", "load_from"))
    }
    config = load_config(model, early)
    task = task_of(config)
    start = _choose_weights(config, model, weights)

    if data is not None:
        description = check_dataset(data, task, record=record, **data_options)
        _warn_of_problems(description)
        batch_size = cfg_options.get("train_dataloader.batch_size", batch_size or 2)
        step_size = cfg_options.get("effective_batch_size") or batch_size * process_count()
        if not all(type(images) is int and images > 0 for images in (batch_size, step_size)):
            raise UserError("a batch size must be a whole number of at least 1")
        fine_tune(
            config,
            description,
            data_options,
            start=start,
            epochs=epochs,
            size=size,
            batch_size=batch_size,
            step_size=step_size,
            flip=flip,
        )
    elif size or flip or data_options:
        raise UserError("--size, --flip and the dataset options need --data; a config sets its own")
    else:
        if epochs:
            _stretch_schedule(config, epochs)
        if batch_size:
            config.train_dataloader.batch_size = batch_size
    if seed is not None:
        config.merge_from_dict({"randomness.seed": seed})
    return load_config(config, cfg_options)


def train(
    model: ModelName,
    data: str | Path | None = None,
    *,
    work_dir: str | Path | None = None,
    resume: bool = False,
    amp: bool = False,
    device: str | None = None,
    **settings: Any,
) -> Run:
    """Train `model`. `settings` are `make_config`'s; `resume` keeps those that are not given."""
    source = load_config(model)
    flags = {name: value for name, value in settings.items() if value not in (None, {})}
    for name, place in (("data", data), ("weights", flags.get("weights"))):
        if place is not None:
            flags[name] = os.path.abspath(place) if os.path.exists(place) else str(place)
    work_dir = work_dir or flags.get("cfg_options", {}).get("work_dir")
    if data is not None and not work_dir:
        name = Path(source.filename or "run").stem.split("_fpn_")[0].split("_160k_")[0]
        work_dir = Path("work_dirs", f"{name}_{Path(os.path.abspath(data)).name}")

    config, record = None, None
    if resume and work_dir and (saved := saved_config(Path(work_dir))):
        earlier = load_config(saved)
        if source.filename and Path(source.filename).samefile(saved):
            earlier.pop("started_with", None)  # those flags have had their effect on this file
        flags, is_new = _with_earlier_flags(flags, earlier), bool(flags)
        amp = amp or bool(earlier.get("amp"))
        config = None if is_new or _was_edited(model, source, earlier) else earlier
        if "data" in flags and not config and (last := Path(work_dir, "last.pth")).is_file():
            record = record_of(read_checkpoint(last), flags["data"])
    if config is None:
        config = make_config(source, **flags, record=record)
        config.started_with = {"config": _digest_of(source), "flags": flags}
    runner = training_runner(config, work_dir=work_dir, resume=resume, amp=amp, device=device)
    runner.splits = record
    runner.train()
    run = runner.record
    return Run(run.folder, run.best if run.best_scores else run.last, run.best_scores or {})


def _digest_of(config: Config) -> str:
    return digest(repr(config.to_dict()).encode())


def _with_earlier_flags(flags: dict[str, Any], earlier: Config) -> dict[str, Any]:
    merged = earlier.to_dict().get("started_with", {}).get("flags", {})
    for name, value in flags.items():
        merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
    return merged


def _was_edited(model: ModelName, source: Config, earlier: Config) -> bool:
    """Whether the user's own config has changed since the run that saved `earlier` was made."""
    if not (isinstance(model, Config) or os.path.isfile(model)):
        return False
    if "started_with" in earlier:
        return earlier.started_with.config != _digest_of(source)
    kinds = {
        c.train_dataloader.dataset.type for c in (source, earlier) if c.get("train_dataloader")
    }
    times = [os.path.getmtime(config.filename) for config in (source, earlier) if config.filename]
    return len(kinds) == 1 and times[0] > times[-1]  # --data changes the kind


def test(
    checkpoint: str | Path,
    model: ModelName | None = None,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    tta: bool = False,
    work_dir: str | Path | None = None,
    amp: bool = False,
    device: str | None = None,
    cfg_options: Options | None = None,
    data_options: Options | None = None,
) -> Scores:
    """Score a checkpoint or an ONNX file on `data`, by default on its own validation data."""
    config, contents = resolve(checkpoint, model)
    if not contents["state_dict"]:
        if tta or amp:
            raise UserError("--tta and --amp need the .pth checkpoint, not its ONNX export")
        config.model.device = device
    if not config.get("test_dataloader"):
        raise UserError("the config has no test_dataloader, which gives the test size")
    dataset = config.test_dataloader.dataset
    record = record_of(contents, data)
    if is_ours(dataset) and (data is None or os.path.abspath(data) == dataset.data_root):
        data, data_options = (
            dataset.data_root,
            {**(dataset.get("options") or {}), **(data_options or {})},
        )
        split = split or dataset.split
    else:  # the model saw none of this data, as far as is known
        record = record or SplitRecord()

    if data is not None:
        description = inspect_dataset(data, task_of(config), record=record, **(data_options or {}))
        if not description.splits:  # any other error stops only training
            raise UserError(description.error)
        _warn_of_problems(description)
        split = split or ("all" if list(description.splits) == ["val"] else "val")
        chosen = [name for name in description.splits if split in (name, "all")]
        if chosen and not any(any(description.counts(name)) for name in chosen):
            raise UserError(
                f"--split {split} of {description.root} has no labels to score against. "
                "Check the export, or choose another split."
            )
        steps = [
            step for step in dataset.pipeline if not ("Load" in step.type or "Pack" in step.type)
        ]
        classes = contents["meta"]["dataset_meta"]["classes"]
        use_test_data(config, description, split, classes, data_options or {}, steps)
    elif split not in (None, "val") or data_options or not config.get("test_evaluator"):
        raise UserError("name the folder of images and labels to score with --data")

    home = Path(checkpoint).parent  # beside a run's checkpoints, the runner writes into test/
    usual = home if (home / "last.pth").is_file() else Path("work_dirs", Path(checkpoint).stem)
    config = load_config(config, cfg_options)
    runner = testing_runner(
        config, contents, work_dir=work_dir or usual, tta=tta, amp=amp, device=device
    )
    runner.splits, runner.keeps_other_scores = record, not work_dir
    return runner.test()


test.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it where it is imported


def _warn_of_problems(description: Description) -> None:
    for problem in description.problems:
        if problem != description.error:
            warn(problem)


def _choose_weights(
    config: Config, model: ModelName, weights: str | Path | None
) -> dict[str, Any] | None:
    """Point the config at its starting weights, and return them if they are a whole model."""
    if weights == "published":
        weights = catalog.published_weights(config.filename or str(model))
    if weights is not None:
        config.load_from = config.model.backbone.init_cfg = None
        config.model.pop("pretrained", None)
    source = weights or config.get("load_from")
    if not source or source == "none":
        return None
    source = os.path.abspath(source) if os.path.exists(source) else str(source)
    checkpoint = read_checkpoint(source)
    if is_backbone_only(checkpoint):
        config.model.backbone.init_cfg = dict(type="Pretrained", checkpoint=source)
        config.load_from = None
        return None
    config.load_from = source
    return checkpoint


def _stretch_schedule(config: Config, epochs: int) -> None:
    """Run a config's own schedule over another number of epochs."""
    if "max_epochs" not in config.train_cfg:
        raise UserError(
            "this config counts iterations, so --epochs needs --data; "
            "or edit its train_cfg and param_scheduler"
        )
    ratio, config.train_cfg.max_epochs = epochs / config.train_cfg.max_epochs, epochs
    schedulers = config.get("param_scheduler") or []
    for scheduler in schedulers if isinstance(schedulers, list) else [schedulers]:
        if scheduler.get("by_epoch", True):
            for key in scheduler.keys() & {"begin", "end", "T_max", "step_size"}:
                scheduler[key] = math.ceil(scheduler[key] * ratio)
            if "milestones" in scheduler:
                scheduler.milestones = [math.ceil(epoch * ratio) for epoch in scheduler.milestones]
