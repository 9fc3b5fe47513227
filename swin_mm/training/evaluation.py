"""The validation and test loop, and the validation loss."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine import dist
from mmengine.dataset import pseudo_collate
from mmengine.evaluator import Evaluator
from mmengine.runner import BaseLoop
from mmengine.structures import PixelData

from swin_mm.errors import UserError
from swin_mm.ops.host import release_spare_memory
from swin_mm.palette import class_colours
from swin_mm.training.batches import seed_all
from swin_mm.training.console import progress_bar
from swin_mm.training.distributed import largest, share_statistics
from swin_mm.training.stopping import Interrupted
from swin_mm.training.workdir import write_json
from swin_mm.training.workers import Workers

if TYPE_CHECKING:
    from swin_mm.training.runner import Runner

Scores = dict[str, float | None]

_LOSS_IMAGES = 16


class EvaluationLoop(BaseLoop):
    """Stands in for mmengine's `ValLoop` and `TestLoop`; `stage` is "val" or "test"."""

    def __init__(self, runner: Runner, dataloader: dict, evaluator: Any, stage: str) -> None:
        dataloader = deepcopy(dataloader)
        # Any other order or padding would give distributed runs other images to score.
        dataloader["sampler"] = {"type": "DefaultSampler", "shuffle": False}
        dataloader.pop("drop_last", None)
        super().__init__(runner, dataloader)
        self.stage, stock = stage, self.dataloader
        batching = dict(batch_sampler=stock.batch_sampler, collate_fn=stock.collate_fn)
        self.batches = Workers(
            stock.dataset, stock, runner.start_method, runner.stop_request, **batching
        )
        runner.cleanup.callback(self.batches.close)
        self.evaluator = runner.build_evaluator(evaluator)
        self.evaluator.dataset_meta = self.dataloader.dataset.metainfo
        runner.visualizer.dataset_meta = self.dataloader.dataset.metainfo

    def run(self) -> Scores:
        runner, stage = self.runner, self.stage
        share_statistics(runner.network)
        runner.call_hook(f"before_{stage}")
        runner.call_hook(f"before_{stage}_epoch")
        runner.model.eval()
        seed_all(runner.seed)
        with (
            self._encoding_masks(),
            progress_bar(stage, total=len(self.dataloader), nested=stage == "val") as bar,
        ):
            for index, batch in enumerate(self.batches):
                if number := largest(runner.stop_request.number):
                    raise Interrupted(number)
                self.run_iter(index, batch)
                bar.update()
        release_spare_memory()  # training has no use for it
        for metric in self.evaluator.metrics:
            if metric.collect_device == "cpu" and metric.collect_dir is None:
                metric.collect_dir = str(Path(runner.log_dir, "results"))  # all nodes share it
        metrics = self.evaluator.evaluate(len(self.dataloader.dataset))
        runner.call_hook(f"after_{stage}_epoch", metrics=metrics)
        runner.call_hook(f"after_{stage}")
        return {
            name: float(value) if math.isfinite(value) else None
            for name, value in metrics.items()
            if isinstance(value, Real)
        }

    @contextmanager
    def _encoding_masks(self) -> Iterator[None]:
        """Have masks predicted as RLE, unless they are drawn or something else reads them."""
        network = self.runner.network
        before = getattr(network, "rle_masks", False)
        network.rle_masks = all(
            type(metric).__name__ == "CocoMetric" for metric in self.evaluator.metrics
        ) and not any(getattr(hook, "draw", False) for hook in self.runner.hooks)
        try:
            yield
        finally:
            network.rle_masks = before

    @torch.no_grad()
    def run_iter(self, index: int, batch: Any) -> None:
        runner, stage = self.runner, self.stage
        runner.call_hook(f"before_{stage}_iter", batch_idx=index, data_batch=batch)
        with runner.autocast():
            outputs = getattr(runner.model, f"{stage}_step")(batch)
        self.evaluator.process(data_samples=outputs, data_batch=batch)
        runner.call_hook(f"after_{stage}_iter", batch_idx=index, data_batch=batch, outputs=outputs)


def write_scores(
    folder: Path, scores: Scores, evaluator: Evaluator, scored: dict[str, Any], palette: Any
) -> None:
    """Write metrics.json, scored.json, and details.json if a metric has per-class results."""
    write_json(folder / "scored.json", scored)
    write_json(folder / "metrics.json", scores)
    for metric in evaluator.metrics:
        if details := getattr(metric, "details", None):
            colours = class_colours(len(details["classes"]), palette)
            write_json(folder / "details.json", details | {"palette": colours.tolist()})


def labels_follow_resize(dataset: dict[str, Any]) -> bool:
    """Whether a validation pipeline leaves its labels at the original image's size."""
    while not dataset.get("pipeline"):
        dataset = dataset.get("dataset") or dataset["datasets"][0]
    steps = [str(transform["type"]) for transform in dataset["pipeline"]]
    loads = [i for i, step in enumerate(steps) if step.endswith(("Annotations", "LabelMap"))]
    if not loads:
        raise UserError(
            "val_loss=True needs labels: add LoadAnnotations to the validation pipeline"
        )
    return not any("Resize" in step for step in steps[loads[0] :])


@torch.no_grad()
def validation_loss(runner: Runner, resize_labels: bool) -> float | None:
    """The mean loss of a few evenly spaced validation images, the same ones every time."""
    dataset, network = runner.val_dataloader.dataset, runner.network
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), _LOSS_IMAGES)).round().astype(int)
    total = torch.zeros((), dtype=torch.float64)
    for index in indices[runner.rank :: runner.world_size].tolist():
        seed_all(runner.seed, index)
        item = dataset[index]
        if resize_labels:
            _resize_labels(item["data_samples"], tuple(item["inputs"].shape[-2:]))
        with runner.autocast():
            losses = network(**network.data_preprocessor(pseudo_collate([item]), True), mode="loss")
        total += float(network.parse_losses(losses)[0])
    dist.all_reduce(total)
    return float(total) / len(indices) if total.isfinite() else None


def _resize_labels(sample: Any, size: tuple[int, ...]) -> None:
    if "gt_sem_seg" in sample:
        labels = F.interpolate(sample.gt_sem_seg.data[None].float(), size, mode="nearest-exact")
        sample.gt_sem_seg = PixelData(data=labels[0].long())
    for name in ("gt_instances", "ignored_instances"):
        if (instances := sample.get(name)) is not None:
            boxes = getattr(instances.bboxes, "tensor", instances.bboxes)
            boxes *= boxes.new_tensor(sample.get("scale_factor", (1, 1))).repeat(2)
            if "masks" in instances:
                instances.masks = instances.masks.resize(size)
