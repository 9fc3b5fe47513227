"""Deciding where a run starts, and putting a saved run back as it was."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import ParamSchedulerHook

from swin_mm import weights
from swin_mm.engine.base_runner import BaseRunner
from swin_mm.engine.console import format_scores
from swin_mm.engine.distributed import on_main
from swin_mm.engine.validation import Scores
from swin_mm.engine.workdir import checkpoints_in, copy_file, write_json
from swin_mm.errors import UserError


def find_start(
    runner: BaseRunner, resume: bool, load_from: str | None
) -> tuple[dict[str, Any] | None, str | None]:
    """The checkpoint to continue, if any, and the weights that the run begins or began with.

    With `resume`, `load_from` names that checkpoint, except that mmseg's --resume leaves it on the
    weights that the run began with.
    """
    record, earlier = runner.record, checkpoints_in(runner.record.folder)
    occupied = f"{record.folder} holds the checkpoints of an earlier run"
    if not resume:
        if earlier:
            raise UserError(f"{occupied}. Pass --resume to continue it, or change --work-dir")
        return None, load_from
    saved = _read(record.last) if record.last.exists() else None
    if saved and load_from in (None, saved["progress"]["started_from"]):
        return saved, saved["progress"]["started_from"]
    if not earlier and record.unsaved.exists():
        started_from = json.loads(record.unsaved.read_bytes())
        if load_from in (None, started_from):
            runner.say("The earlier run stopped before its first checkpoint: starting it again")
            return None, started_from
    if load_from is None:
        raise UserError(
            f"there is nothing to resume in {record.folder}: it has no last.pth. Name the earlier "
            "run's --work-dir, or leave out --resume to start a new run"
            + (f", perhaps with --weights {earlier[0]}" if earlier else "")
        )
    saved = _read(load_from)
    if not earlier:
        return saved, load_from
    if Path(load_from).resolve().parent != record.folder.resolve():
        raise UserError(f"{occupied}. To continue from {load_from}, change --work-dir")
    return saved, saved["progress"]["started_from"]


def restore(runner: BaseRunner, saved: dict[str, Any]) -> None:
    """Load the weights, the optimiser's moments and the history."""
    source = Path(weights.name_of(saved))
    record, loop, progress = runner.record, runner.train_loop, saved["progress"]
    for name, now in record.resume_invariants().items():
        if (before := progress["facts"].get(name)) != now:
            raise UserError(
                f"cannot resume {source}: its {name} was {before} and is now {now}. Repeat the "
                "first run's flags or give --work-dir alone, or start a new run with --weights"
            )
    if saved["meta"]["iter"] > loop.max_iters:
        raise UserError(
            f"cannot resume {source}: it is at iteration {saved['meta']['iter']}, and this run "
            f"ends at {loop.max_iters}. Repeat the first run's flags, or raise --epochs"
        )
    if changed := [k for k, v in record.recipe_digests().items() if progress["recipe"].get(k) != v]:
        runner.logger.warning(f"resuming with other settings than before in {', '.join(changed)}")
    on_main(lambda: _fetch_best(runner, source, saved["meta"]["iter"]))
    record.best_scores = _best_scores(runner)
    runner.call_hook("after_load_checkpoint", checkpoint=saved)
    weights.load_weights(runner.network, saved)
    _restore_optimizer(runner, saved, source)
    loop.iter, loop.epoch = saved["meta"]["iter"], saved["meta"]["iter"] // loop.epoch_length
    loop.owes_validation = progress["validation_follows"] or loop.validation_is_due()
    record.losses, record.validations = progress["losses"].tolist(), progress["validations"]
    record.began -= progress.get("seconds", 0)
    _replay_schedules(runner)
    if source.resolve() == record.last.resolve():
        record.saved_iter = loop.iter
    else:
        record.save_last()
    runner.say(f"Resuming {source} at iteration {loop.iter} of {loop.max_iters}")


def _read(source: str | Path) -> dict[str, Any]:
    checkpoint = weights.read_checkpoint(source)
    if "swin_mm" not in checkpoint["meta"] or not checkpoint.keys() >= {"progress", "optimizer"}:
        raise UserError(
            f"there is nothing to resume in {source}: it has weights only, not the state of a "
            "swin_mm run. Resume from a last.pth, or start a new run from it with --weights (in a "
            "config, load_from) and without --resume"
        )
    return checkpoint


def _restore_optimizer(runner: BaseRunner, saved: dict[str, Any], source: Path) -> None:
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


def _replay_schedules(runner: BaseRunner) -> None:
    """Step the config's schedulers up to now, so that a longer run gets the longer schedule."""
    hook, loop = ParamSchedulerHook(), runner.train_loop
    validations = {entry["iter"]: entry for entry in runner.record.validations}
    runner.optim_wrapper._global_step = 0  # or they warn that the optimiser has not stepped
    for step in range(1, loop.iter + 1):
        hook.after_train_iter(runner, step)
        if step % loop.epoch_length == 0:
            hook.after_train_epoch(runner)
        hook.after_val_epoch(runner, validations.get(step))


def _fetch_best(runner: BaseRunner, source: Path, step: int) -> None:
    """A run that goes on in another folder takes its best checkpoint along."""
    best, theirs = runner.record.best, source.with_name("best.pth")
    if not best.exists() and theirs.exists():
        meta = weights.read_checkpoint(theirs)["meta"]
        if meta.get("seed") == runner.seed and meta["iter"] <= step:
            for path in (*source.parent.glob("details.json"), theirs):
                copy_file(path, best.with_name(path.name))


def _best_scores(runner: BaseRunner) -> Scores | None:
    """best.pth carries its own scores, since it may be newer than last.pth and metrics.json."""
    record = runner.record
    if not record.best.exists():
        return None
    best = weights.read_checkpoint(record.best)
    scores, scored = best["meta"].get("scores"), best["meta"].get("scored")
    if runner.val_loop is not None and scored != on_main(lambda: record.scored["digest"]):
        state = "have changed since" if scored else "may have changed since"
        runner.say(f"The validation images or labels {state} {record.best} was scored")
        runner.load_checkpoint(deepcopy(best))  # hooks may swap its weights
        scores = runner.val_loop.run()
        on_main(lambda: record.rescore_best(best, scores))
        runner.say(f"Scored again: {format_scores(scores)}")
    elif scores is not None:
        on_main(lambda: write_json(record.best.with_name("metrics.json"), scores))
        if runner.val_loop is not None:
            on_main(lambda: write_json(record.best.with_name("scored.json"), record.scored))
    return scores
