"""What a training run leaves behind: its checkpoints, best scores and history."""

import math
import time
import zlib
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from mmengine.hooks import CheckpointHook
from mmengine.utils import apply_to

from swin_mm import weights
from swin_mm.config_parts import datasets_in
from swin_mm.data import SplitRecord
from swin_mm.data.hold_out import REGIONS, SEEN
from swin_mm.engine import provenance
from swin_mm.engine.base_runner import BaseRunner
from swin_mm.engine.distributed import on_main
from swin_mm.engine.validation import Scores, write_scores
from swin_mm.engine.workdir import copy_file, durable_write, write_config, write_json
from swin_mm.errors import UserError

SAVE_SECONDS = 30 * 60  # the most work that a crash may cost, whatever the config's interval
_HISTORY_POINTS = 2000
_USUAL_METRICS = ("coco/segm_mAP", "coco/bbox_mAP", "mIoU")
_HOOK_SETTINGS = {
    "type",
    "_scope_",
    "interval",
    "by_epoch",
    "max_keep_ckpts",
    "save_best",
    "rule",
    "save_last",
}
_RECIPE_KEYS = ("model", "train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler")


class RunRecord:
    """Takes the place of mmengine's `CheckpointHook`, whose `settings` it reads."""

    def __init__(self, runner: BaseRunner, settings: dict[str, Any]) -> None:
        defaults = {"save_optimizer": True, "save_param_scheduler": True}
        for key, value in settings.items():
            if key not in _HOOK_SETTINGS and (value or None) != defaults.get(key):
                raise UserError(
                    f"default_hooks.checkpoint.{key}={value!r} is not supported: a run keeps "
                    "last.pth and best.pth in its work directory. Remove the setting"
                )
        self.runner, self.settings = runner, settings
        self.folder = Path(runner.work_dir)
        self.last, self.best = self.folder / "last.pth", self.folder / "best.pth"
        self.unsaved = self.folder / ".unsaved"  # lets --resume restart a run that saved nothing
        self.started_from: str | None = None  # the run's first `load_from`
        self.losses: list[float] = []
        self.validations: list[dict[str, Any]] = []
        self.best_scores: Scores | None = None
        self.saved_iter, self.saved_at = 0, time.monotonic()
        self.began = time.monotonic()  # as if it had never been stopped

    @cached_property
    def splits(self) -> SplitRecord:
        """The images of our own datasets, with all that the run trained on before."""
        runner, paths = self.runner, {}
        for split in ("train", "val"):
            config = runner.cfg.get(f"{split}_dataloader")
            if any(map(provenance.is_ours, datasets_in(config))):
                paths[split] = provenance.image_paths(
                    getattr(runner, f"{split}_dataloader").dataset
                )
        if "val" in paths and (cut := provenance.image_paths(runner.val_dataloader.dataset, True)):
            paths[REGIONS] = cut
        now = dict(SplitRecord.of(paths).splits)
        if runner.splits and "train" in now:
            before = runner.splits.splits
            now["train"] = now["train"].union(before.get("train", ()), before.get(SEEN, ()))
            now |= {SEEN: before[SEEN]} if SEEN in before else {}
        return SplitRecord(now)

    @cached_property
    def scored(self) -> dict[str, Any]:
        """What the run's scores are measured on."""
        runner = self.runner
        named = provenance.name_data(runner.cfg.get("val_dataloader"))
        described = provenance.describe_data(runner.val_dataloader.dataset, self.splits)
        return {"checkpoint": self.best.name, **named, "tta": False, **described}

    def saved_config(self) -> dict[str, Any]:
        """The config that repeats this run from its start."""
        config = self.runner.cfg.to_dict()
        config.update(launcher="none", resume=False, load_from=self.started_from)
        config["randomness"] = {**config.get("randomness", {}), "seed": self.runner.seed}
        return config

    def is_due(self) -> bool:
        """Whether the config's interval has just ended."""
        loop, interval = self.runner.train_loop, self.settings.get("interval", -1)
        unit = len(loop.dataloader) if self.settings.get("by_epoch", True) else 1
        return interval > 0 and loop.iter % (interval * unit) == 0

    def is_overdue(self) -> bool:
        return time.monotonic() - self.saved_at > SAVE_SECONDS

    def what_is_kept(self) -> str:
        if not self.saved_iter:
            return "No checkpoint was saved."
        return f"{self.last} holds iteration {self.saved_iter}; --resume continues from there."

    def resume_invariants(self) -> dict[str, Any]:
        """What a resumed run must share with the saved one for its state to mean the same."""
        loader, network = self.runner.train_dataloader, self.runner.network
        return {
            "number of images a step": loader.step_size,
            "number of training images": loader.images,
            "kind of loop": "epochs" if loader.by_epoch else "iterations",
            "list of classes": [str(name) for name in network.dataset_meta.get("classes") or ()],
            "optimiser": type(self.runner.optim_wrapper.optimizer).__name__,
        }

    def recipe_digests(self) -> dict[str, int]:
        config = self.runner.cfg.to_dict()
        return {key: zlib.crc32(_canonical(config.get(key)).encode()) for key in _RECIPE_KEYS}

    def trained_parameters(self) -> dict[str, torch.Tensor]:
        """The optimiser's parameters by name, in the order in which its state numbers them."""
        names = {parameter: name for name, parameter in self.runner.network.named_parameters()}
        groups = self.runner.optim_wrapper.optimizer.param_groups
        return {names[parameter]: parameter for group in groups for parameter in group["params"]}

    def write_start(self) -> None:
        write_config(self.folder, self.saved_config())
        self.write_history()
        if self.runner.val_loop is not None:
            self.runner.logger.info(f"Scoring {provenance.in_words(self.scored)}")
        if not self.saved_iter:
            write_json(self.unsaved, self.started_from)

    def save_last(self) -> None:
        on_main(self._write_last)
        self.saved_iter, self.saved_at = self.runner.iter, time.monotonic()

    def add_validation(self, scores: Scores, loss: float | None) -> bool:
        """Record a validation, and keep the weights if none has scored better."""
        step = self.runner.iter
        entry = {"epoch": self.runner.train_dataloader.epoch_of(step), "iter": step, **scores}
        self.validations.append(entry if loss is None else entry | {"loss": loss})
        is_best = self._best_score(scores) >= self._best_score(self.best_scores or scores)
        if is_best:
            self.best_scores = scores
            on_main(lambda: self._write_best(scores))
        on_main(self.write_history)
        return is_best

    def write_history(self) -> None:
        """A long run's training losses are averaged over equal windows."""
        loader, train = self.runner.train_dataloader, []
        window = max(1, math.ceil(len(self.losses) / _HISTORY_POINTS))
        for start in range(0, len(self.losses), window):
            losses = self.losses[start : start + window]
            step = start + len(losses)
            train.append({"epoch": loader.epoch_of(step), "iter": step, "loss": fmean(losses)})
        write_json(self.folder / "history.json", {"train": train, "val": self.validations})
        write_json(self.folder / "time.json", {"seconds": round(time.monotonic() - self.began, 1)})

    def _best_score(self, scores: Scores) -> float:
        name = self.runner.cfg.get("best_metric") or self.settings.get("save_best")
        if not scores:  # an evaluator that only writes predictions: keep the latest
            return 0
        if name in (None, "auto"):
            name = next(key for key in (*_USUAL_METRICS, *scores) if key in scores)
        if not isinstance(name, str) or name not in scores:
            raise UserError(
                f"best_metric is {name!r}, but validation gives {', '.join(scores)}. Name one of "
                f"those. {self.what_is_kept()}"
            )
        lower_wins = any(key in name for key in CheckpointHook._default_less_keys)
        rule = self.settings.get("rule") or ("less" if lower_wins else "greater")
        score = scores[name]
        return -math.inf if score is None else -score if rule == "less" else score

    def _write_last(self) -> None:
        progress = {
            "facts": self.resume_invariants(),
            "recipe": self.recipe_digests(),
            "parameters": list(self.trained_parameters()),
            "started_from": self.started_from,
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "validations": self.validations,
            "seconds": time.monotonic() - self.began,
            "validation_follows": self.runner.train_loop.validation_is_due(),
        }
        optimizer = self.runner.optim_wrapper.state_dict()
        self._write(self.last, {}, optimizer=optimizer, progress=progress)
        self.unsaved.unlink(missing_ok=True)
        self.write_history()
        if (keep := self.settings.get("max_keep_ckpts", -1)) > 1 and self.is_due():
            step, unit = self.runner.iter, "iter"
            if self.settings.get("by_epoch", True):
                step, unit = step // len(self.runner.train_dataloader), "epoch"
            copy_file(self.last, self.folder / f"{unit}_{step}.pth")
            oldest = step - keep * self.settings["interval"]
            (self.folder / f"{unit}_{oldest}.pth").unlink(missing_ok=True)

    def _write_best(self, scores: Scores) -> None:
        self._write(self.best, self._validated(scores))
        self._write_scores(scores)

    def _validated(self, scores: Scores) -> dict[str, Any]:
        """What the last validation adds to a checkpoint's `meta`."""
        details = (getattr(one, "details", {}) for one in self.runner.val_evaluator.metrics)
        threshold = next(filter(None, (one.get("best_threshold") for one in details)), None)
        return {"scores": scores, "scored": self.scored["digest"], "min_score": threshold}

    def rescore_best(self, checkpoint: dict[str, Any], scores: Scores) -> None:
        """Put new scores into best.pth, whose contents are `checkpoint`."""
        checkpoint["meta"] |= self._validated(scores)
        checkpoint["meta"].setdefault("splits", self.splits.to_text())
        self._write_scores(scores)
        with durable_write(self.best) as file:
            torch.save(dict(checkpoint), file)

    def _write_scores(self, scores: Scores) -> None:
        palette = self.runner.network.dataset_meta.get("palette")
        write_scores(self.folder, scores, self.runner.val_evaluator, self.scored, palette)

    def _write(self, path: Path, meta: dict[str, Any], **state: Any) -> None:
        runner = self.runner
        tensors = runner.network.state_dict()
        for name, tensor in tensors.items():
            if not tensor.sum(dtype=torch.float32).isfinite():
                raise UserError(
                    f"training diverged: {name} is not finite after iteration {runner.iter}. "
                    f"{self.what_is_kept()} Lower the learning rate"
                )
        meta |= {"epoch": runner.epoch, "iter": runner.iter, "seed": runner.seed}
        meta["splits"] = self.splits.to_text()
        meta["dataset_meta"] = runner.network.dataset_meta
        meta["dataset_meta"] = weights.dataset_meta({"meta": meta})  # as plain data
        weights.stamp(meta, self.saved_config())
        checkpoint = {"meta": meta, "state_dict": tensors, **state}
        runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        if runner.device.type != "cpu":
            checkpoint = apply_to(checkpoint, torch.is_tensor, torch.Tensor.cpu)
        with durable_write(path) as file:
            torch.save(checkpoint, file)


def _canonical(value: Any) -> str:
    """Equal for configs that differ only in the order of their keys."""
    if isinstance(value, dict):
        value = sorted((str(key), _canonical(item)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        value = [_canonical(item) for item in value]
    return str(value)
