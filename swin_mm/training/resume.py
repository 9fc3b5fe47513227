"""Deciding where a run starts, and putting a saved run back as it was."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.hooks import ParamSchedulerHook

from swin_mm import weights
from swin_mm.errors import UserError
from swin_mm.training.distributed import on_main
from swin_mm.training.evaluation import Scores
from swin_mm.training.workdir import checkpoints_in, copy_file, write_json

if TYPE_CHECKING:
    from swin_mm.training.runner import Runner


def find_saved_run(runner: "Runner", resume: bool, load_from: str | None) -> dict[str, Any] | None:
    """The checkpoint to continue from, or None for a new run that overwrites nothing."""
    folder, last = runner.record.folder, runner.record.last
    earlier = checkpoints_in(folder)
    occupied = f"{folder} holds the checkpoints of an earlier run. "
    if not resume:
        if earlier:
            raise UserError(occupied + "Pass --resume to continue it, or choose another --work-dir")
        return None
    if last.exists():
        saved = _read(last)
        # mmseg's --resume leaves `load_from` on the weights that the run began with.
        if load_from in (None, saved["progress"]["started_from"]):
            return saved
    elif not earlier and _began_but_never_saved(folder) and not _is_saved_run(load_from):
        runner.say("The earlier run stopped before its first checkpoint: starting it again")
        return None
    if load_from is None:
        if earlier:
            return _read(earlier[0])
        raise UserError(
            f"there is nothing to resume in {folder}. Name the earlier run's --work-dir, or leave "
            "out --resume to start a new run"
        )
    if earlier and Path(load_from).resolve().parent != folder.resolve():
        raise UserError(occupied + f"To continue from {load_from}, choose another --work-dir")
    saved = _read(load_from)
    if not earlier:
        saved["progress"]["started_from"] = load_from
    return saved


def restore(runner: "Runner", saved: dict[str, Any]) -> None:
    """Load the weights, the optimiser's moments and the history."""
    source = Path(weights.name_of(saved))
    record, loop, progress = runner.record, runner.train_loop, saved["progress"]
    for name, now in record.fixed_facts().items():
        if (before := progress["facts"].get(name)) != now:
            raise UserError(
                f"cannot resume {source}: its {name} was {before} and is now {now}. Repeat the "
                "first run's flags, or start a new run from it with --weights"
            )
    if saved["meta"]["iter"] > loop.max_iters:
        raise UserError(
            f"cannot resume {source}: it is at iteration {saved['meta']['iter']}, and this run "
            f"ends at {loop.max_iters}. Repeat the first run's flags, or raise --epochs"
        )
    if changed := [k for k, v in record.recipe_digests().items() if progress["recipe"].get(k) != v]:
        runner.logger.warning(f"resuming with other settings than before in {', '.join(changed)}")
    runner.call_hook("after_load_checkpoint", checkpoint=saved)
    weights.load_weights(runner.network, saved)
    _restore_optimizer(runner, saved, source)
    loop.iter = saved["meta"]["iter"]
    record.started_from = progress["started_from"]
    record.losses, record.validations = progress["losses"].tolist(), progress["validations"]
    _replay_schedules(runner)
    record.best_scores = on_main(lambda: _restore_best(runner, source))
    if source.resolve() == record.last.resolve():
        record.saved_iter = loop.iter
    else:
        record.save_last()
    runner.say(f"Resuming {source} at iteration {loop.iter} of {loop.max_iters}")


def _read(source: str | Path) -> dict[str, Any]:
    checkpoint = weights.read_checkpoint(source)
    if "progress" not in checkpoint or "optimizer" not in checkpoint:
        raise UserError(
            f"there is nothing to resume in {source}: it has weights only, not the state of a "
            "swin_mm run. Resume from a last.pth, or start a new run from it with --weights (in a "
            "config, load_from) and without --resume"
        )
    return checkpoint


def _is_saved_run(source: str | None) -> bool:
    return source is not None and "progress" in weights.read_checkpoint(source)


def _began_but_never_saved(folder: Path) -> bool:
    history = folder / "history.json"
    return history.exists() and not json.loads(history.read_bytes())["train"]


def _restore_optimizer(runner: "Runner", saved: dict[str, Any], source: Path) -> None:
    """Only the moments are restored: learning rates and decay follow the config."""
    names, parameters = saved["progress"]["parameters"], runner.record.trained_parameters()
    if differing := sorted(set(names) ^ set(parameters)):
        raise UserError(
            f"cannot resume {source}: only one of the two runs trains {differing[0]}. Repeat the "
            "first run's frozen_stages, or start a new run from it with --weights"
        )
    by_name = {names[index]: state for index, state in saved["optimizer"]["state"].items()}
    current = runner.optim_wrapper.state_dict()
    current["state"] = {i: by_name[name] for i, name in enumerate(parameters) if name in by_name}
    if "loss_scaler" in current and "loss_scaler" in saved["optimizer"]:
        current["loss_scaler"] = saved["optimizer"]["loss_scaler"]
    runner.optim_wrapper.load_state_dict(current)
    # Fused kernels assume that moments lie in memory as their parameter does.
    for parameter, state in runner.optim_wrapper.optimizer.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and value.ndim and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter).copy_(value)


def _replay_schedules(runner: "Runner") -> None:
    """Step the config's schedulers up to now, so that a longer run gets the longer schedule."""
    hook, loop = ParamSchedulerHook(), runner.train_loop
    validations = {entry["iter"]: entry for entry in runner.record.validations}
    runner.optim_wrapper._global_step = 0  # or they warn that the optimiser has not stepped
    for step in range(1, loop.iter + 1):
        hook.after_train_iter(runner, step)
        if step % loop.epoch_length == 0:
            hook.after_train_epoch(runner)
        hook.after_val_epoch(runner, validations.get(step))


def _restore_best(runner: "Runner", source: Path) -> Scores | None:
    """best.pth carries its own scores, since it may be newer than last.pth and metrics.json."""
    best, theirs = runner.record.best, source.with_name("best.pth")
    if not best.exists() and theirs.exists():
        meta = weights.read_checkpoint(theirs)["meta"]
        if meta.get("seed") == runner.seed and meta["iter"] <= runner.iter:
            copy_file(theirs, best)
    scores = weights.read_checkpoint(best)["meta"].get("scores") if best.exists() else None
    if scores is not None:
        write_json(best.with_name("metrics.json"), scores)
    return scores
