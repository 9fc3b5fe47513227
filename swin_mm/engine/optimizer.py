"""Precision, the optimiser, and one step of it over several micro-batches."""

import math
from collections import defaultdict
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from mmengine import dist
from mmengine.optim import AmpOptimWrapper, OptimWrapper, build_optim_wrapper
from torch import nn

from swin_mm.engine.base_runner import BaseRunner
from swin_mm.engine.batches import MicroBatch
from swin_mm.errors import UserError

# The published recipes name these for parameters that only some backbone settings create.
_OPTIONAL_KEYS = {"absolute_pos_embed", "relative_position_bias_table"}
_FUSABLE = "Adam", "AdamW", "swin_mm.MuonAdamW"


def build_optimizer(runner: BaseRunner, config: dict[str, Any]) -> OptimWrapper:
    config = deepcopy(config)
    if config.get("accumulative_counts", 1) != 1:
        raise UserError(
            "optim_wrapper.accumulative_counts would change what an iteration is; remove it and "
            "set effective_batch_size to the number of images a step"
        )
    config.pop("dtype", None)
    loss_scale = config.pop("loss_scale", "dynamic")
    if runner.amp_dtype == torch.float16:
        config.update(type="AmpOptimWrapper", loss_scale=loss_scale)
    elif "AmpOptimWrapper" in str(config.get("type")):
        config["type"] = "OptimWrapper"
    optimizer = config["optimizer"]
    fusable = optimizer["type"] in _FUSABLE and runner.device.type in ("cpu", "cuda")
    if fusable and not optimizer.get("foreach"):
        optimizer.setdefault("fused", True)
    paramwise = config.get("paramwise_cfg") or {}
    _refuse_unmatched_keys(runner.network, paramwise.get("custom_keys", {}))
    wrapper = build_optim_wrapper(runner.network, config)
    merge_groups(wrapper.optimizer)
    return wrapper


def _refuse_unmatched_keys(model: nn.Module, custom_keys: dict[str, Any]) -> None:
    names = [name for name, _ in model.named_parameters()]
    for key in custom_keys:
        if key not in _OPTIONAL_KEYS and not any(key in name for name in names):
            raise UserError(
                f"optim_wrapper.paramwise_cfg.custom_keys has {key!r}, which is part of no "
                "parameter's name, so its settings would apply to nothing; correct or remove it"
            )


def merge_groups(optimizer: torch.optim.Optimizer) -> None:
    """mmengine makes a group of each parameter, and a fused kernel takes one group at a time."""
    merged: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        settings = repr(sorted((key, value) for key, value in group.items() if key != "params"))
        merged.setdefault(settings, group | {"params": []})["params"] += group["params"]
    optimizer.param_groups[:] = merged.values()


def take_step(runner: BaseRunner, step: list[MicroBatch]) -> dict[str, float]:
    """Update the weights once, and return the losses. `loss` is over all processes' images."""
    network, wrapper = runner.network, runner.optim_wrapper
    logs = []
    for batch in step:
        batch.seed_model()
        with (
            runner.model.no_sync()
            if runner.distributed and batch is not step[-1]
            else nullcontext()
        ):
            with runner.autocast():
                losses = runner.model(**network.data_preprocessor(batch.data, True), mode="loss")
            loss, logged = network.parse_losses(losses)
            wrapper.backward(loss * (batch.weight * runner.world_size))  # processes are averaged
        logs.append({name: value.detach().to(loss) for name, value in logged.items()})

    groups = wrapper.optimizer.param_groups
    parameters = [p for group in groups for p in group["params"] if p.grad is not None]
    # The float16 scaler overflows on purpose, and skips those steps.
    gradients = [] if isinstance(wrapper, AmpOptimWrapper) else [p.grad for p in parameters]
    norm = torch.nn.utils.get_total_norm(gradients).to(loss)
    # A GPU is waited for once.
    values = iter(torch.stack([*(v for log in logs for v in log.values()), norm]).tolist())
    numbers = [{name: next(values) for name in log} for log in logs]
    total = sum(batch.weight * log["loss"] for batch, log in zip(step, numbers, strict=True))
    dist.all_reduce(summed := torch.tensor(total, dtype=torch.float64))
    if not (summed.isfinite() and math.isfinite(next(values))):
        raise _divergence(runner, step, numbers)
    wrapper.step()
    wrapper.zero_grad()

    means: dict[str, float] = defaultdict(float)
    for log in numbers:
        for name, value in log.items():
            means[name] += value / len(numbers)
    return means | {"loss": float(summed)}


def _divergence(runner: BaseRunner, step: list[MicroBatch], logs: list[dict]) -> UserError:
    mine = [
        (
            [f"{k} is {v}" for k, v in log.items() if k != "loss" and not math.isfinite(v)],
            [str(sample.get("img_path", "?")) for sample in batch.data["data_samples"]],
        )
        for batch, log in zip(step, logs, strict=True)
    ]
    batches = [batch for theirs in dist.all_gather_object(mine) for batch in theirs]
    guilty = [batch for batch in batches if batch[0]] or batches
    faults, images = (dict.fromkeys(x for batch in guilty for x in batch[i]) for i in (0, 1))
    return UserError(
        f"training diverged at iteration {runner.iter + 1}: "
        f"{', '.join(faults) or 'the gradient is not finite'}, on {', '.join(images)}. "
        f"{runner.record.what_is_kept()} Check those images' labels, or lower the learning rate "
        "with --cfg-options optim_wrapper.optimizer.lr=..."
    )
