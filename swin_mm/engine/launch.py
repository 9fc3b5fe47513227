"""From a config and the flags that every entry point shares, to a runner."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_mm.config_parts import datasets_in
from swin_mm.engine.base_runner import wants_amp
from swin_mm.engine.runner import Runner
from swin_mm.errors import UserError
from swin_mm.models import family_of, find_family


def training_runner(
    config: Config,
    *,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    amp: bool = False,
    device: str | None = None,
) -> Runner:
    """A runner to call `train()` on. `resume` is True for the work directory's run, or a file."""
    config = _with_flags(config, work_dir, amp, device)
    if resume:
        config.resume, config.load_from = True, None if resume is True else str(resume)
    return Runner.from_cfg(config)


def testing_runner(
    config: Config,
    checkpoint: str | Path | dict[str, Any],
    *,
    work_dir: str | Path | None = None,
    tta: bool = False,
    amp: bool = False,
    device: str | None = None,
) -> Runner:
    """A runner to call `test()` on. `checkpoint` may be one that has been read already."""
    config = _with_flags(config, work_dir, amp, device)
    opened = checkpoint if isinstance(checkpoint, dict) else None
    config.load_from, config.resume = None if opened else str(checkpoint), False
    if tta:
        _augment_tests(config)
    # Hooks that ask for the iteration would otherwise load the training data.
    config.train_dataloader = config.train_cfg = config.param_scheduler = None
    config.amp_dtype = (config.get("optim_wrapper") or {}).get("dtype")
    config.amp, config.optim_wrapper = wants_amp(config), None
    runner = Runner.from_cfg(config)
    runner.opened_checkpoint, runner.keeps_other_scores = opened, not work_dir
    return runner


def _with_flags(
    config: Config, work_dir: str | Path | None, amp: bool, device: str | None
) -> Config:
    find_family(config)  # refuses a config without a model
    config = deepcopy(config)
    default = Path("work_dirs", Path(config.filename or "run").stem)
    config.work_dir = str(work_dir or config.get("work_dir") or default)
    if amp:
        config.amp = True
    if device:
        config.device = device
    return config


def _augment_tests(config: Config) -> None:
    if family_of(config).task != "semantic":
        raise UserError("--tta is for semantic segmentation only; test detectors without it")
    if not (config.get("tta_model") and config.get("tta_pipeline")):
        raise UserError("--tta needs tta_model and tta_pipeline in the config")
    if config.get("tile"):
        raise UserError("--tta predicts whole images; add --tile off")
    for dataset in datasets_in(config.test_dataloader):
        dataset.pipeline = config.tta_pipeline
    config.model = {**config.tta_model, "module": config.model}
