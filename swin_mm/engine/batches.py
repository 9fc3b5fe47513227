"""Which images each optimiser step sees: the same on any device count, and after a resume."""

import math
import random
from collections.abc import Generator, Iterator
from contextlib import closing
from copy import deepcopy
from itertools import batched, chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from swin_mm.engine.base_runner import BaseRunner
from swin_mm.engine.workers import Workers
from swin_mm.errors import UserError

_SAMPLE_STREAM, _MODEL_STREAM = 0, 1


def seed_all(*key: int) -> None:
    """Make all later random draws a function of `key` alone."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    # A data worker must leave CUDA alone.
    (torch.manual_seed if torch.cuda.is_initialized() else torch.default_generator.manual_seed)(
        seed
    )


def micro_batch_size(effective: int, batch_size: int, processes: int) -> int:
    """The largest size up to `batch_size` that divides a step and gives every process work."""
    if processes > effective:
        raise UserError(
            f"a step of {effective} images cannot keep {processes} processes busy; use fewer, or "
            "raise effective_batch_size and the learning rate with --cfg-options"
        )
    limit = min(batch_size, effective // processes)
    return next(size for size in range(limit, 0, -1) if effective % size == 0)


class MicroBatch(NamedTuple):
    """The images of one forward pass."""

    indices: list[int]
    position: int  # how many images the run has seen before them
    weight: float  # their share of the step's loss
    seed: int
    data: Any = None

    def seed_model(self) -> None:
        """Fix dropout and RoI sampling, whichever process this batch falls to."""
        seed_all(self.seed, _MODEL_STREAM, self.position)


class _StepReader(Dataset):
    def __init__(self, stock: DataLoader) -> None:
        self.dataset, self.collate = stock.dataset, stock.collate_fn

    def __getitem__(self, step: list[MicroBatch]) -> list[MicroBatch]:
        return [batch._replace(data=self.collate(list(self._samples(batch)))) for batch in step]

    def _samples(self, batch: MicroBatch) -> Iterator[Any]:
        for position, index in enumerate(batch.indices, batch.position):
            seed_all(batch.seed, _SAMPLE_STREAM, position)
            yield self.dataset[index]


class StepLoader:
    """Gives this process its micro-batches of each optimiser step.

    The config's samplers lay out one stream of images, as for a single process. Steps are cut
    from it, and their micro-batches dealt out to the processes in turn. An epoch's last step may
    be short; without epochs, the stream runs on from one pass over the data into the next.
    """

    def __init__(self, runner: BaseRunner, config: dict, by_epoch: bool) -> None:
        self.rank, self.processes, self.seed = runner.rank, runner.world_size, runner.seed
        self.by_epoch, self._starting = by_epoch, (runner.start_method, runner.stop_request)
        asked = config.get("batch_size", 1)
        self.step_size = runner.cfg.get("effective_batch_size")
        for name, value in [("the batch size", asked), ("effective_batch_size", self.step_size)]:
            if value is not None and (type(value) is not int or value < 1):
                raise UserError(f"{name} must be a whole number of at least 1, not {value!r}")
        self.step_size = self.step_size or asked * self.processes
        self.batch_size = micro_batch_size(self.step_size, asked, self.processes)

        config = deepcopy(config) | {"batch_size": self.batch_size}
        if "InfiniteSampler" in str(config["sampler"]["type"]):
            config["sampler"]["type"] = "DefaultSampler"
        self._stock = runner.build_dataloader(config, seed=self.seed)
        self.dataset = self._stock.dataset
        sampler = self._stock.batch_sampler.sampler
        if not hasattr(sampler, "total_size"):
            raise UserError(
                f"a run cannot be resumed exactly with {type(sampler).__name__}; use "
                "DefaultSampler, InfiniteSampler or ClassAwareSampler"
            )
        self.images = sampler.num_samples = sampler.total_size = len(self.dataset)
        sampler.rank, sampler.world_size = 0, 1
        if self._stock.batch_sampler.drop_last:
            self.images -= self.images % self.batch_size
        if not self.images:
            raise UserError("the training data does not fill one batch; lower --batch-size")

    def __len__(self) -> int:
        """Steps in one pass over the data."""
        return math.ceil(self.images / self.step_size)

    def images_before(self, step: int) -> int:
        if not self.by_epoch:
            return step * self.step_size
        epochs, steps = divmod(step, len(self))
        return epochs * self.images + steps * self.step_size

    def epoch_of(self, steps: int) -> int:
        """The pass over the data, from 1, in which the run stands after `steps` steps."""
        return math.ceil(self.images_before(steps) / self.images)

    def plan(self, start: int, stop: int) -> Iterator[list[MicroBatch]]:
        """Steps `start` to `stop`, with no image loaded."""
        first_pass, skipped = divmod(self.images_before(start), self.images)
        stream = islice(chain.from_iterable(map(self._order, count(first_pass))), skipped, None)
        for step in range(start, stop):
            position = self.images_before(step)
            indices = list(islice(stream, self.images_before(step + 1) - position))
            batches = []
            for part in batched(indices, self.batch_size, strict=False):
                batches.append(MicroBatch([*part], position, len(part) / len(indices), self.seed))
                position += len(part)
            # Gradient and BatchNorm exchanges need as many passes in every process.
            batches += [batches[0]._replace(weight=0.0)] * (-len(batches) % self.processes)
            yield batches[self.rank :: self.processes]

    def load(self, start: int, stop: int) -> Generator[list[MicroBatch]]:
        """Steps `start` to `stop`, with their data."""
        plan: dict = dict(batch_size=None, sampler=self.plan(start, stop), collate_fn=list)
        with closing(
            Workers(_StepReader(self._stock), self._stock, *self._starting, **plan)
        ) as steps:
            yield from steps

    def _order(self, epoch: int) -> Iterator[int]:
        batches = self._stock.batch_sampler
        batches.sampler.set_epoch(epoch)
        return chain.from_iterable(batches)
