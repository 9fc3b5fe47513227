"""The validation and test loop, and the validation loss."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine import dist
from mmengine.dataset import Compose, pseudo_collate
from mmengine.evaluator import Evaluator
from mmengine.model import BaseTTAModel
from mmengine.runner import BaseLoop
from mmengine.structures import InstanceData, PixelData

from swin_mm.config_parts import datasets_in, type_name
from swin_mm.engine.base_runner import BaseRunner
from swin_mm.engine.batches import seed_all
from swin_mm.engine.console import progress_bar
from swin_mm.engine.distributed import all_reduce_max, share_statistics
from swin_mm.engine.stopping import Interrupted
from swin_mm.engine.workdir import write_json
from swin_mm.engine.workers import Workers
from swin_mm.errors import UserError
from swin_mm.inference.network import Network
from swin_mm.inference.onnx.file import OnnxModel
from swin_mm.inference.preprocessing import Prepared, without_resizing
from swin_mm.inference.results import Masks
from swin_mm.ops.cpu.host import release_spare_memory
from swin_mm.palette import class_colours

Scores = dict[str, float | None]

_LOSS_IMAGES = 16


class EvaluationLoop(BaseLoop):
    """Stands in for mmengine's `ValLoop` and `TestLoop`; `stage` is "val" or "test"."""

    def __init__(self, runner: BaseRunner, dataloader: dict, evaluator: Any, stage: str) -> None:
        dataloader = deepcopy(dataloader)
        # Any other order or padding would give distributed runs other images to score.
        dataloader["sampler"] = {"type": "DefaultSampler", "shuffle": False}
        dataloader.pop("drop_last", None)
        for dataset in datasets_in(dataloader) if runner.cfg.get("tile") else ():
            dataset["pipeline"] = without_resizing(dataset["pipeline"])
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
        network = self._network()
        with progress_bar(stage, total=len(self.dataloader), nested=stage == "val") as bar:
            for index, batch in enumerate(self.batches):
                if number := all_reduce_max(runner.stop_request.number):
                    raise Interrupted(number)
                self.run_iter(index, batch, network)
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

    def _network(self) -> Network | None:
        """`predict`'s route, but for what it has no counterpart of, such as test-time augmentation.

        A user's own metric may read any output of the model, so it gets those if it can.
        """
        runner = self.runner
        owners = {type(metric).__module__.partition(".")[0] for metric in self.evaluator.metrics}
        is_needed = runner.cfg.get("tile") or isinstance(runner.network, OnnxModel)
        is_plain = owners <= {"swin_mm", "mmdet", "mmseg"} and not isinstance(
            runner.model, BaseTTAModel
        )
        with suppress(*[UserError] * (not is_needed)):
            if is_needed or is_plain:
                return Network(runner.cfg, runner.network, runner.device)
        return None

    def _predict(self, network: Network, pixels: torch.Tensor, sample: Any) -> Any:
        found = network(Prepared(pixels.permute(1, 2, 0).numpy(), sample.metainfo))
        if isinstance(found, np.ndarray):
            sample.pred_sem_seg = PixelData(data=torch.from_numpy(found)[None].long())
            return sample
        boxes, scores, labels = map(torch.from_numpy, found[:3])
        sample.pred_instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        for truth in map(sample.get, ("gt_instances", "ignored_instances")):
            if hasattr(truth, "bboxes"):
                truth.bboxes = getattr(truth.bboxes, "tensor", truth.bboxes)  # as hooks expect them
        if found.crops is not None:
            masks = Masks(found.crops, tuple(sample.ori_shape[:2]))
            encodes = all(type(one).__name__ == "CocoMetric" for one in self.evaluator.metrics)
            if encodes and not any(getattr(hook, "draw", False) for hook in self.runner.hooks):
                sample.pred_instances.masks = list(map(masks.rle, range(len(masks))))
            else:
                sample.pred_instances.masks = torch.from_numpy(np.array(masks))
        return sample

    @torch.no_grad()
    def run_iter(self, index: int, batch: Any, network: Network | None) -> None:
        runner, stage = self.runner, self.stage
        runner.call_hook(f"before_{stage}_iter", batch_idx=index, data_batch=batch)
        with runner.autocast():
            if network:
                images = zip(batch["inputs"], batch["data_samples"], strict=True)
                outputs = [self._predict(network, *image) for image in images]
            else:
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


def loss_pipeline(config: Any) -> Callable[[Any, int], Any]:
    """What makes a training item of a validation image, as `val_loss` asks."""
    if isinstance(config.val_loss, dict):
        pipeline = Compose(config.val_loss["pipeline"])
        return lambda dataset, index: pipeline(dataset.get_data_info(index))
    loader = config.val_dataloader
    steps = loader["dataset"].get("pipeline") or datasets_in(loader)[0]["pipeline"]
    names = list(map(type_name, steps))
    loads = [i for i, name in enumerate(names) if name.endswith(("Annotations", "LabelMap"))]
    if not loads:
        raise UserError(
            "val_loss=True needs labels: add LoadAnnotations to the validation pipeline"
        )

    def load(dataset: Any, index: int) -> Any:
        item = dataset[index]
        if not any("Resize" in name for name in names[loads[0] :]):
            _resize_labels(item["data_samples"], tuple(item["inputs"].shape[-2:]))
        return item

    return load


@torch.no_grad()
def validation_loss(runner: BaseRunner, load: Callable[[Any, int], Any]) -> float | None:
    """The mean loss of a few evenly spaced validation images, the same ones every time."""
    dataset, network = runner.val_dataloader.dataset, runner.network
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), _LOSS_IMAGES)).round().astype(int)
    total = torch.zeros((), dtype=torch.float64)
    for index in indices[runner.rank :: runner.world_size].tolist():
        seed_all(runner.seed, index)
        item = load(dataset, index)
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
