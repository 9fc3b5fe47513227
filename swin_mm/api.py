"""The verbs that run a model: `swin_mm.train`, `test` and `demo`."""

import os
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_mm.data import Places, SplitRecord, inspect_dataset
from swin_mm.data.reading import folders_of
from swin_mm.data.shapes import write_shapes
from swin_mm.engine.launch import testing_runner, training_runner
from swin_mm.engine.provenance import is_ours, record_of
from swin_mm.engine.validation import Scores
from swin_mm.engine.workdir import saved_config
from swin_mm.errors import UserError
from swin_mm.files import digest
from swin_mm.finetune.config import Options, make_config, warn_of_problems
from swin_mm.finetune.earlier import load_source
from swin_mm.finetune.pipelines import use_test_data
from swin_mm.inference import predict
from swin_mm.inference.loading import ModelName, resolve
from swin_mm.inference.preprocessing import use_tile
from swin_mm.models import family_of
from swin_mm.openmmlab.config import load_config
from swin_mm.weights import read_checkpoint

DEMO_IMAGES = {"train": 100, "val": 16, "test": 6}


@dataclass(frozen=True)
class Run:
    """A finished training run."""

    work_dir: Path
    checkpoint: Path  # the best one, or the last where nothing was validated
    metrics: Scores


def train(
    model: ModelName,
    data: Places | None = None,
    *,
    work_dir: str | Path | None = None,
    resume: bool = False,
    amp: bool = False,
    device: str | None = None,
    **settings: Any,
) -> Run:
    """Train a model, or go on from a checkpoint.

    `settings` are `make_config`'s; `resume` keeps those that are not given.
    """
    source, folders = load_source(model), [] if data is None else folders_of(data)
    flags = {name: value for name, value in settings.items() if value not in (None, {})}
    if folders:
        flags["data"] = list(map(str, folders)) if folders[1:] else str(folders[0])
    if place := flags.get("weights"):
        flags["weights"] = os.path.abspath(place) if os.path.exists(place) else str(place)
    work_dir = work_dir or flags.get("cfg_options", {}).get("work_dir")
    if folders and not work_dir:
        name = re.split("_(?:fpn|160k|50e)_", Path(source.filename or "run").stem)[0]
        name = Path(source.load_from).parent.name if "continues" in source else name
        work_dir = Path("work_dirs", "_".join([name, *(folder.name for folder in folders)]))

    config, resumed = None, None
    if resume and work_dir and (saved := saved_config(Path(work_dir))):
        earlier = load_config(saved)
        if source.filename and Path(source.filename).samefile(saved):
            earlier.pop("started_with", None)  # those flags have had their effect on this file
        flags, is_new = _with_earlier_flags(flags, earlier), bool(flags)
        amp = amp or bool(earlier.get("amp"))
        config = None if is_new or _was_edited(model, source, earlier) else earlier
        if "data" in flags and not config and (last := Path(work_dir, "last.pth")).is_file():
            resumed = read_checkpoint(last)
    if config is None:
        config = make_config(source, **flags, resumed=resumed)
        config.started_with = {"config": _digest_of(source), "flags": flags}
    runner = training_runner(config, work_dir=work_dir, resume=resume, amp=amp, device=device)
    runner.splits = record_of(resumed, flags["data"]) if resumed else None
    del resumed  # its tensors would stay for the whole run
    runner.train()
    run = runner.record
    return Run(run.folder, run.best if run.best_scores else run.last, run.best_scores or {})


def _digest_of(config: Config) -> str:
    return digest(repr(config.to_dict()).encode())


def _with_earlier_flags(flags: dict[str, Any], earlier: Config) -> dict[str, Any]:
    merged = earlier.to_dict().get("started_with", {}).get("flags", {})
    for name, value in flags.items():
        merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
    return merged


def _was_edited(model: ModelName, source: Config, earlier: Config) -> bool:
    """Whether the user's own config has changed since the run that saved `earlier` was made."""
    if "continues" in source or not (isinstance(model, Config) or os.path.isfile(model)):
        return False
    if "started_with" in earlier:
        return earlier.started_with.config != _digest_of(source)
    kinds = {
        c.train_dataloader.dataset.type for c in (source, earlier) if c.get("train_dataloader")
    }
    times = [os.path.getmtime(config.filename) for config in (source, earlier) if config.filename]
    return len(kinds) == 1 and times[0] > times[-1]  # --data changes the kind


def test(
    checkpoint: str | Path,
    model: ModelName | None = None,
    data: Places | None = None,
    *,
    split: str | None = None,
    tile: int | str | None = None,
    tta: bool = False,
    work_dir: str | Path | None = None,
    amp: bool = False,
    device: str | None = None,
    cfg_options: Options | None = None,
    data_options: Options | None = None,
) -> Scores:
    """Score a checkpoint or an ONNX file on `data`, by default on its own validation data."""
    config, contents = resolve(checkpoint, model)
    if not contents["state_dict"]:
        if tta or amp:
            raise UserError("--tta and --amp need the .pth checkpoint, not its ONNX export")
        config.model.device = device
    if not config.get("test_dataloader"):
        raise UserError("the config has no test_dataloader, which gives the test size")
    dataset = config.test_dataloader.dataset
    record = record_of(contents, data)
    if is_ours(dataset) and (data is None or folders_of(data) == folders_of(dataset.data_root)):
        data, data_options = (
            dataset.data_root,
            {**(dataset.get("options") or {}), **(data_options or {})},
        )
        split = split or dataset.split
    else:  # the model saw none of this data, as far as is known
        record = record or SplitRecord()

    if data is not None:
        description = inspect_dataset(
            data, family_of(config).task, record=record, **(data_options or {})
        )
        if not description.splits:  # any other error stops only training
            raise UserError(description.error)
        warn_of_problems(description)
        split = split or ("all" if list(description.splits) == ["val"] else "val")
        chosen = [name for name in description.splits if split in (name, "all")]
        if chosen and not any(any(description.counts(name)) for name in chosen):
            raise UserError(
                f"--split {split} of {description.root} has no labels to score against. "
                "Check the export, or choose another split."
            )
        steps = [dict(type="swin_mm.LoadImage", bands=dataset.pipeline[0].get("bands"))]
        steps += [step for step in dataset.pipeline if not re.search("Load|Pack", step.type)]
        classes = contents["meta"]["dataset_meta"]["classes"]
        use_test_data(config, description, split, classes, data_options or {}, steps)
    elif split not in (None, "val") or data_options or not config.get("test_evaluator"):
        raise UserError("name the folder of images and labels to score with --data")

    home = Path(checkpoint).parent  # beside a run's checkpoints, the runner writes into test/
    usual = home if (home / "last.pth").is_file() else Path("work_dirs", Path(checkpoint).stem)
    use_tile(config := load_config(config, cfg_options), tile)
    runner = testing_runner(
        config, contents, work_dir=work_dir or usual, tta=tta, amp=amp, device=device
    )
    runner.splits, runner.keeps_other_scores = record, not work_dir
    return runner.test()


test.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it where it is imported


def demo(
    model: ModelName = "mask-rcnn_swin-t",
    *,
    work_dir: str | Path | None = None,
    device: str | None = None,
    **settings: Any,
) -> Run:
    """Train on generated data, score it and draw predictions. `settings` are `make_config`'s."""
    unused = (Path("work_dirs", f"demo{n if n > 1 else ''}") for n in count(1))
    folder = Path(work_dir or next(path for path in unused if not path.exists()))
    data = folder / "shapes"
    if data.exists() and not (data / "test/test_001.png").is_file():
        raise UserError(f"the demo would write into {data}; choose another --work-dir")
    write_shapes(data, DEMO_IMAGES)
    settings = dict(epochs=3, size=192, seed=0) | settings
    run = train(model, data, work_dir=folder, device=device, **settings)
    predict(run.checkpoint, [data / "test"], folder / "predictions", device=device)
    print(f"Pictures of unseen images: {folder / 'predictions'}\nReport: {folder / 'report.html'}")
    return run
