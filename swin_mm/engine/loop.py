"""The training loop. It can stop after any step, and go on from there exactly."""

import bisect
from collections.abc import Iterator
from contextlib import closing

from mmengine.runner import BaseLoop
from mmengine.runner.utils import calc_dynamic_intervals
from torch import nn
from tqdm import tqdm

from swin_mm.engine.base_runner import BaseRunner
from swin_mm.engine.batches import MicroBatch, StepLoader
from swin_mm.engine.console import format_scores, progress_bar
from swin_mm.engine.distributed import all_reduce_max
from swin_mm.engine.heap import keeping_freed_memory
from swin_mm.engine.optimizer import take_step
from swin_mm.engine.stopping import Interrupted
from swin_mm.engine.validation import loss_pipeline, validation_loss
from swin_mm.errors import UserError

_OVERDUE = 1  # votes for a save; lower than any signal's number


class TrainLoop(BaseLoop):
    """Stands in for mmengine's epoch and iteration loops. An iteration is one optimiser step.

    As in mmengine, a loop of iterations is one long epoch to the hooks.
    """

    def __init__(
        self,
        runner: BaseRunner,
        dataloader: dict,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        val_begin: int = 1,
        val_interval: int | None = None,
        dynamic_intervals: list[tuple[int, int]] | None = None,
    ) -> None:
        length = max_epochs or max_iters or 0
        if (max_epochs and max_iters) or length < 1 or length != int(length):
            raise UserError(
                "train_cfg needs either max_epochs or max_iters, a whole number of at least 1"
            )
        self.by_epoch = bool(max_epochs)
        super().__init__(runner, StepLoader(runner, dataloader, self.by_epoch))
        self.max_epochs = int(max_epochs or 1)
        self.epoch_length = len(self.dataloader) if self.by_epoch else int(length)
        self.max_iters = self.max_epochs * self.epoch_length
        self.iter = self.epoch = 0
        self.stop_training = False  # set by EarlyStoppingHook
        self.owes_validation = False  # a checkpoint is written before its validation
        self.val_begin = val_begin
        self.val_interval = val_interval or (1 if self.by_epoch else 1000)
        self._intervals = calc_dynamic_intervals(self.val_interval, dynamic_intervals)
        has_loss = runner.cfg.get("val_loss") and runner.cfg.get("val_dataloader")
        self._loss_pipeline = loss_pipeline(runner.cfg) if has_loss else None
        runner.visualizer.dataset_meta = self.dataloader.dataset.metainfo

    def run(self) -> nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        bar = progress_bar("train", total=self.max_iters, initial=self.iter, unit="step")
        memory = keeping_freed_memory(runner.device)
        try:
            with bar, memory, runner.stop_request.listening():
                if self.owes_validation and runner.val_loop is not None:
                    self._validate()
                while self.iter < self.max_iters and not self.stop_training:
                    # Workers serve the whole run, unless a hook may change the data between epochs.
                    last = self.epoch + 1 if runner.cfg.get("custom_hooks") else self.max_epochs
                    with closing(
                        self.dataloader.load(self.iter, last * self.epoch_length)
                    ) as steps:
                        while self.epoch < last and not self.stop_training:
                            self._run_epoch(steps, bar)
        except Interrupted:
            runner.say(f"Stopped. {runner.record.what_is_kept()}")
            raise
        runner.call_hook("after_train")
        return runner.model

    def _run_epoch(self, steps: Iterator[list[MicroBatch]], bar: tqdm) -> None:
        runner, end = self.runner, (self.epoch + 1) * self.epoch_length
        runner.call_hook("before_train_epoch")
        if self.by_epoch:
            bar.set_description(f"epoch {self.epoch + 1}/{self.max_epochs}", refresh=False)
        while self.iter < end and not self.stop_training:
            try:
                step = next(steps)
            except Interrupted:  # between two steps, so all is in order
                if self.iter > runner.record.saved_iter:
                    runner.record.save_last()
                raise
            bar.set_postfix(loss=f"{self.run_iter(step):.3f}", refresh=False)
            bar.update()
            if self.iter == end:
                runner.call_hook("after_train_epoch")
                self.epoch += 1
            self._save_and_validate()

    def run_iter(self, step: list[MicroBatch]) -> float:
        runner = self.runner
        arguments = {"batch_idx": self.iter % self.epoch_length, "data_batch": step[0].data}
        if not runner.model.training:
            runner.model.train()
        runner.call_hook("before_train_iter", **arguments)
        losses = take_step(runner, step)
        runner.record.losses.append(losses["loss"])
        runner.call_hook("after_train_iter", **arguments, outputs=losses)
        self.iter += 1
        return losses["loss"]

    def _save_and_validate(self) -> None:
        record, validate = self.runner.record, self.validation_is_due()
        vote = all_reduce_max(self.runner.stop_request.number or _OVERDUE * record.is_overdue())
        if vote or validate or record.is_due() or self.iter == self.max_iters or self.stop_training:
            record.save_last()
        if vote > _OVERDUE:
            raise Interrupted(vote)
        if validate:
            self._validate()

    def validation_is_due(self) -> bool:
        if self.runner.val_loop is None or (self.by_epoch and self.iter % self.epoch_length):
            return False
        done = self.iter // self.epoch_length if self.by_epoch else self.iter
        milestones, intervals = self._intervals
        self.val_interval = intervals[bisect.bisect(milestones, done + 1) - 1]
        on_schedule = done >= self.val_begin and done % self.val_interval == 0
        return on_schedule or self.iter == self.max_iters

    def _validate(self) -> None:
        runner = self.runner
        scores = runner.val_loop.run()
        loss = validation_loss(runner, self._loss_pipeline) if self._loss_pipeline else None
        is_best = runner.record.add_validation(scores, loss)
        when = f"epoch {self.epoch}" if self.by_epoch else f"iteration {self.iter}"
        runner.say(f"{when}: {format_scores(scores)}{'  (best)' * is_best}")
