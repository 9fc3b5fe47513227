"""mmengine's `Runner`, made safe to stop, resume and spread over any number of devices."""

import os
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine.optim import OptimWrapper
from torch import nn

from swin_mm import weights
from swin_mm.backbones.base import FROM_SWIN
from swin_mm.config_parts import datasets_in
from swin_mm.engine import distributed, provenance, resume
from swin_mm.engine.base_runner import BaseRunner
from swin_mm.engine.batches import seed_all
from swin_mm.engine.classes import check_head_classes, check_same_classes, check_stock_labels
from swin_mm.engine.console import format_scores
from swin_mm.engine.from_swin import start_from_swin
from swin_mm.engine.heap import keeping_freed_memory
from swin_mm.engine.loop import TrainLoop
from swin_mm.engine.optimizer import build_optimizer
from swin_mm.engine.record import RunRecord
from swin_mm.engine.runs import settings_of
from swin_mm.engine.stopping import explaining_shortages
from swin_mm.engine.validation import EvaluationLoop, Scores, write_scores
from swin_mm.engine.workdir import checkpoints_in, folder_for_scores, lock_work_dir
from swin_mm.engine.workers import worker_count
from swin_mm.errors import UserError
from swin_mm.registry import RUNNERS


@RUNNERS.register_module()
class Runner(BaseRunner):
    """Runs stock configs with its own loops and saving; see docs/long-runs.md.

    Further config keys: `effective_batch_size`, `amp`, `device`, `best_metric`, `val_loss` and
    `report`.
    """

    model: Any
    _resume: bool
    opened_checkpoint: dict[str, Any] | None = None  # `load_from`, where it has been read already
    keeps_other_scores = False  # whether `test` goes beside a work directory that has some
    _saved_run: dict[str, Any] | None = None

    def train(self) -> nn.Module:
        """Train, leaving last.pth, best.pth, metrics.json, history.json and config.py."""
        if self._train_loop is None:
            raise UserError("the config has no train_cfg, so it cannot be trained")
        self.record = RunRecord(self, self._checkpoint_settings)
        with explaining_shortages(), lock_work_dir(self.record.folder), self.cleanup:
            self._saved_run, self._load_from = resume.find_start(
                self, self._resume, self._load_from
            )
            self.record.started_from, self._resume = self._load_from, bool(self._saved_run)
            if self._saved_run:
                self.set_randomness(
                    self._saved_run["meta"]["seed"], deterministic=self.deterministic
                )
                self.splits = self.splits or provenance.record_of(self._saved_run)
            elif self._load_from and any(
                map(provenance.is_ours, datasets_in(self.cfg.get("train_dataloader")))
            ):
                self.splits = provenance.record_to_continue(
                    weights.read_checkpoint(self._load_from)
                )
            for loader in (self._train_dataloader, self._val_dataloader):
                provenance.follow_record(loader, self.splits)
            self._adopt_classes(self.train_dataloader.dataset)
            if not self._saved_run:
                distributed.on_main(lambda: check_stock_labels(self.train_dataloader.dataset))
            if self.val_loop is not None:
                check_same_classes(
                    self.network.dataset_meta, self.val_dataloader.dataset, "the training data"
                )
            model = super().train()
            self._write_report(self.record.folder)
        return model

    def val(self) -> dict:
        with self.cleanup:
            return super().val()

    def test(self) -> Scores:
        """Score `load_from` on the test data, leaving metrics.json and scored.json."""
        if self._test_loop is None:
            raise UserError("the config has no test_cfg, so it cannot be tested")
        source = self.opened_checkpoint or self._load_from
        if not (source or self._has_loaded):
            raise UserError("there are no weights to test; name a checkpoint in load_from")
        checkpoint = weights.read_checkpoint(source) if isinstance(source, str) else source
        name = weights.name_of(checkpoint) if checkpoint else "the model in memory"
        scored = {
            "checkpoint": os.path.abspath(name) if os.path.exists(name) else name,
            **provenance.name_data(self.cfg.get("test_dataloader")),
            "tta": "module" in self.cfg.get("model", {}),
        }
        folder = distributed.on_main(lambda: self._folder_for(scored))
        with explaining_shortages(), lock_work_dir(folder), self.cleanup:
            splits = self.splits or (provenance.record_of(checkpoint) if checkpoint else None)
            provenance.follow_record(self._test_dataloader, splits)
            self._adopt_classes(dataset := self.test_dataloader.dataset)
            self.call_hook("before_run")
            meta = weights.dataset_meta(self.load_checkpoint(checkpoint)) if checkpoint else {}
            for metric in self.test_evaluator.metrics if checkpoint else ():
                metric.min_score = weights.min_score(checkpoint or {})
            with keeping_freed_memory(self.device):
                scores = self.test_loop.run()
            self.call_hook("after_run")
            scored |= distributed.on_main(lambda: provenance.describe_data(dataset, splits))
            results = scores, self.test_evaluator, scored
            palette = meta.get("palette") or dataset.metainfo.get("palette")
            distributed.on_main(lambda: write_scores(folder, *results, palette))
            self._write_report(folder)
        self.say(f"Scored {provenance.in_words(scored)}")
        self.say(f"{format_scores(scores)}  ({folder / 'metrics.json'})")
        return scores

    def _folder_for(self, scored: dict[str, Any]) -> Path:
        folder = Path(self.work_dir)
        if checkpoints_in(folder):  # the metrics.json there belongs to best.pth
            return folder_for_scores(folder / "test", scored)
        return folder_for_scores(folder, scored) if self.keeps_other_scores else folder

    def load_checkpoint(self, source: Any, *, fine_tune: bool = False) -> dict[str, Any]:
        checkpoint = source if isinstance(source, dict) else weights.read_checkpoint(source)
        if not fine_tune and isinstance(self._test_loop, EvaluationLoop):
            meta = weights.dataset_meta(checkpoint)
            check_same_classes(meta, self.test_dataloader.dataset, weights.name_of(checkpoint))
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        if checkpoint["state_dict"] or self.network.state_dict():  # an ONNX model has neither
            with self.console.aloud():
                weights.load_weights(self.network, checkpoint, fine_tune=fine_tune)
        self._has_loaded = True
        return checkpoint

    def _write_report(self, folder: Path) -> None:
        if self.cfg.get("report", True) and self.rank == 0:
            from swin_mm.visuals.report import write_report  # loads matplotlib

            title, settings = Path(self.work_dir).name, settings_of(folder)
            self.say(f"Report: {write_report(folder, title, settings)}")

    def _adopt_classes(self, dataset: Any) -> None:
        self.network.dataset_meta = dataset.metainfo
        check_head_classes(self.network, dataset, self.cfg)

    # What mmengine's `train` calls, in its order.

    def build_train_loop(self, loop: Any) -> Any:
        if not isinstance(loop, dict):
            return loop
        settings = {
            key: value for key, value in loop.items() if key not in ("type", "_scope_", "by_epoch")
        }
        if "BasedTrainLoop" not in str(loop.get("type", "BasedTrainLoop")):
            raise UserError("train_cfg.type must be EpochBasedTrainLoop or IterBasedTrainLoop")
        return TrainLoop(self, self._train_dataloader, **settings)

    def build_dataloader(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        remedy = "Check the config's data paths and class names, or pass --data"
        empty = UserError(f"the dataset has no usable image. {remedy}")
        if isinstance(dataloader, dict):  # `Workers` starts and stops them
            dataloader = {"pin_memory": self.device.type == "cuda"} | dataloader
            dataloader["persistent_workers"] = False
            if dataloader.get("num_workers", 0) is None:
                dataloader["num_workers"] = worker_count(self.device)
        try:
            loader = mmengine.runner.Runner.build_dataloader(dataloader, *args, **options)
        except FileNotFoundError as error:
            raise UserError(f"the data is missing: {error.filename or error}. {remedy}") from error
        except ValueError as error:
            if "need at least one array" not in str(error):
                raise
            raise empty from error
        if not len(loader.dataset):
            raise empty
        return loader

    def build_optim_wrapper(self, optim_wrapper: Any) -> OptimWrapper:
        if isinstance(optim_wrapper, OptimWrapper):
            return optim_wrapper
        self.model.train()  # freezes what is to be frozen
        return build_optimizer(self, optim_wrapper)

    def scale_lr(self, optim_wrapper: OptimWrapper, auto_scale_lr: dict | None = None) -> None:
        """Scale by the images in a whole step, where mmengine counts one pass of each process."""
        if auto_scale_lr and auto_scale_lr.get("enable"):
            ratio = self.train_dataloader.step_size / auto_scale_lr["base_batch_size"]
            for group in optim_wrapper.param_groups:
                group["lr"] *= ratio
            self.say(f"The learning rate is scaled by {ratio:g} for the size of a step")

    def build_val_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict) and "ValLoop" in str(loop.get("type", "ValLoop")):
            return EvaluationLoop(self, self._val_dataloader, self._val_evaluator, "val")
        return super().build_val_loop(loop)

    def build_test_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict) and "TestLoop" in str(loop.get("type", "TestLoop")):
            return EvaluationLoop(self, self._test_dataloader, self._test_evaluator, "test")
        return super().build_test_loop(loop)

    def _init_model_weights(self) -> None:
        if self._saved_run:
            return
        if self._load_from and hasattr(self.network, "backbone"):
            self.network.backbone.init_cfg = None  # its download would only be overwritten
        backbone: Any = getattr(self.network, "backbone", None)
        start = getattr(backbone, "init_cfg", None)
        if from_swin := isinstance(start, dict) and start.get("type") == FROM_SWIN:
            backbone.init_cfg = None
        seed_all(self.seed)
        with self.console.aloud():
            self.network.init_weights()
            if from_swin:
                start_from_swin(self)

    def load_or_resume(self) -> None:
        if not hasattr(self, "record"):  # `val` on its own
            return super().load_or_resume()
        if self._saved_run:
            resume.restore(self, self._saved_run)
            self._saved_run = None
        elif self._load_from:
            self.load_checkpoint(self._load_from, fine_tune=True)
        self._has_loaded = True
        distributed.on_main(self.record.write_start)
        self.say(self._describe_step())
        if self.distributed:
            self.model = distributed.parallelise(self.model, self.device, self.cfg)

    def _describe_step(self) -> str:
        loader = self.train_dataloader
        passes = loader.step_size // loader.batch_size
        line = (
            f"{loader.step_size} images a step: {passes} x {loader.batch_size}, over "
            f"{self.world_size} {self.device.type} process{'es' * (self.world_size > 1)}"
        )
        if passes > self.world_size:
            line += " with gradient accumulation"
        norms = [
            m for m in self.network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)
        ]
        if norms := [norm for norm in norms if norm.training]:
            synchronised = all(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
            seen = loader.batch_size * (self.world_size if synchronised else 1)
            line += f"; BatchNorm sees {seen} at a time"
        return f"{line}; {str(self.amp_dtype or torch.float32).removeprefix('torch.')}"

    def _maybe_compile(self, target: str) -> None:
        if settings := self.cfg.get("compile"):
            self.model.compile(**({} if settings is True else settings))
