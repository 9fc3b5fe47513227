"""The `swin-mm` command: argument parsing, and a call to the Python function of the same name."""

import atexit
import gc
import json
import sys
from argparse import SUPPRESS, Action, ArgumentParser
from dataclasses import fields
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from mmengine.config import DictAction

import swin_mm
from swin_mm import catalog, data
from swin_mm.engine import heap
from swin_mm.errors import UserError, reporting
from swin_mm.openmmlab.config import as_literal_text
from swin_mm.openmmlab.deferred import defer_imports


class _Once(Action):
    """For flags that look as if they could add up: argparse would drop all but the last."""

    def __call__(
        self, parser: ArgumentParser, namespace: Any, value: Any, flag: Any = None
    ) -> None:
        if getattr(namespace, self.dest, value) != value:
            sys.exit(f"error: {flag} is given twice, and only one can be used")
        setattr(namespace, self.dest, value)


def _tile(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


_MODEL = "a name from `swin-mm list`, or a config file"
_CHECKPOINT = "a .pth or .onnx file, or a model's name for its published weights"
# fmt: off
_FLAGS: dict[str, dict[str, Any]] = {
    "--model": dict(help=f"for other people's checkpoints: {_MODEL}"),
    "--data": dict(metavar="DIR", action="append",
                   help="a folder of images and labels; give it again to merge several"),
    "--epochs": dict(type=int, metavar="N", help="times each training image is shown"),
    "--size": dict(type=int, metavar="PX",
                   help="the longer image side (detection) or the crop side (segmentation)"),
    "--batch-size": dict(type=int, metavar="N", help="images at a time in each process"),
    "--weights": dict(metavar="W", help="a path, URL or Hugging Face id of a backbone or whole "
                      "model, 'published' or 'none' (default: ImageNet)"),
    "--flip": dict(choices=("none", "horizontal", "all"),
                   help="random flips in training (default: horizontal, if the classes allow)"),
    "--seed": dict(type=int, metavar="N", help="makes the run repeatable"),
    "--cfg-options": dict(nargs="+", action=DictAction, metavar="K=V",
                          help="config values, such as optim_wrapper.optimizer.lr=1e-4"),
    "--work-dir": dict(metavar="DIR", help="for checkpoints, scores and the report"),
    "--resume": dict(action="store_true", help="continue the run in the work directory"),
    "--amp": dict(action="store_true", help="mixed precision, where the device has it"),
    "--device": dict(help="cpu, cuda or cuda:N (default: a GPU if there is one)"),
    "--split": dict(help="train, val (the default), test or all"),
    "--tta": dict(action="store_true", help="multi-scale and flipped testing (UPerNet)"),
    "--tile": dict(type=_tile, metavar="PX|off",
                   help="cut images into squares of this side, at their own resolution"),
    "--min-score": dict(type=float, metavar="S",
                        help="count and draw objects from this score (default: the checkpoint's)"),
    "--draw": dict(metavar="masks,boxes,names,scores", help="what to show of each object"),
    "--labels": dict(choices=("coco", "labelme", "yolo", "masks"),
                     help="also write the results as a dataset, to correct and train on"),
    "--json": dict(action="store_true", dest="as_json", help="print JSON"),
}
# fmt: on
_RECIPE = "--data --epochs --size --tile --batch-size --weights --flip --seed --cfg-options"


def _list() -> None:
    rows = [("MODEL", "PARAMETERS", "PUBLISHED RESULT", "WEIGHTS")]
    for name, model in catalog.MODELS.items():
        result = f"{model.scores} ({model.credit})" if model.scores else "-"
        rows.append((name, f"{model.parameters}M", result, "published" if model.weights else "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def _check(as_json: bool = False, **arguments: Any) -> None:
    found = swin_mm.check(**arguments)
    print(json.dumps(found, indent=2) if as_json else found)
    if "out" in arguments and found["splits"]:
        print(f"Samples: {Path(arguments['out'], 'samples.png')}", file=sys.stderr)
    if found.error:
        sys.exit(1)


def _compare(runs: list[str], as_json: bool = False) -> None:
    found = swin_mm.compare(runs)
    print(json.dumps(found, indent=2) if as_json else found)


def _config(out: str, **arguments: Any) -> None:
    if Path(out).suffix != ".py":
        raise UserError(f"--out must name a .py file, not {out}")
    if Path(out).exists():
        raise UserError(f"{out} exists already; remove it, or choose another --out")
    config = swin_mm.make_config(**arguments)
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    Path(out).write_text(as_literal_text(config.pretty_text), "utf-8")
    print(f"Wrote {out}. Train it with: swin-mm train {out}")


def _predict(**arguments: Any) -> None:
    if failures := swin_mm.predict(**arguments):
        raise UserError(f"{len(failures)} of the inputs, named above, could not be predicted")


def _parser() -> ArgumentParser:
    summary = (swin_mm.__doc__ or "").split("\n")[0]
    parser = ArgumentParser(prog="swin-mm", description=summary, suggest_on_error=True)
    parser.add_argument("--version", action="version", version=swin_mm.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, flags: str = "", reads_data: bool = False) -> ArgumentParser:
        # Flags that are not given are not passed, so the defaults are the functions' own.
        sub = commands.add_parser(name, help=text, description=text, argument_default=SUPPRESS)
        sub.suggest_on_error = True
        for flag in flags.split():
            sub.add_argument(flag, **_FLAGS[flag])
        if reads_data:
            group = sub.add_argument_group("for a dataset that can be read in two ways")
            for option in fields(data.ReadOptions):
                flag = f"--{option.name.replace('_', '-')}"
                group.add_argument(flag, action=_Once, **option.metadata)
            sub.set_defaults(data_options={})
        return sub

    command("list", "show the models, their published results and weights")

    sub = command(
        "demo",
        "train on generated data, score it and draw predictions",
        "--work-dir --weights --epochs --device",
    )
    sub.add_argument("model", nargs="?", default="mask-rcnn_swin-t", help=_MODEL)

    sub = command("check", "show what a dataset holds and what is wrong with it", "--json", True)
    sub.add_argument("data", nargs="+", metavar="DIR", help="folders of images and labels")
    sub.add_argument("--out", metavar="DIR", help="save a sheet of samples with their labels here")

    sub = command("config", "write a flat config to edit or to inherit from", _RECIPE, True)
    sub.add_argument("model", help=_MODEL)
    sub.add_argument("--out", required=True, metavar="FILE", help="the .py file to write")

    sub = command("train", "train a model", f"{_RECIPE} --work-dir --resume --amp --device", True)
    sub.add_argument("model", help=f"{_MODEL}; or a checkpoint to go on from")

    sub = command("compare", "show runs' settings, scores and times side by side", "--json")
    sub.add_argument("runs", nargs="+", metavar="RUN", help="work directories")

    flags = "--model --data --split --tile --tta --work-dir --amp --device --cfg-options"
    command("test", "score a checkpoint", flags, True).add_argument("checkpoint", help=_CHECKPOINT)

    sub = command(
        "predict",
        "predict on images and videos",
        "--model --tile --min-score --draw --labels --amp --device",
    )
    sub.add_argument("checkpoint", help=_CHECKPOINT)
    sub.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs")
    sub.add_argument("--out", required=True, metavar="DIR", help="for pictures and results")

    sub = command("export", "export a checkpoint to ONNX, and check the file", "--model")
    sub.add_argument("checkpoint", help="a .pth file, or a model's name for its published weights")
    sub.add_argument("--out", required=True, metavar="FILE", help="the .onnx file to write")
    return parser


def _start_quickly(name: str, arguments: dict[str, Any]) -> None:
    """Settings that only a process of our own may take."""
    heap.is_allowed = True
    gc.set_threshold(100_000)  # the libraries make a million objects, and keep them all
    # Skip collecting them at exit, unless Triton is there to report its own as leaks.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    brings_code = Path(arguments.get("model", "")).is_file() or "cfg_options" in arguments
    if name in ("predict", "test") and not brings_code:
        defer_imports()


def main(argv: list[str] | None = None) -> None:
    arguments = vars(_parser().parse_args(argv))
    name = arguments.pop("command")
    if argv is None:
        _start_quickly(name, arguments)
    for option in arguments.keys() & {option.name for option in fields(data.ReadOptions)}:
        arguments["data_options"][option] = arguments.pop(option)
    own: dict[str, Any] = {"list": _list, "check": _check, "config": _config, "predict": _predict}
    own["compare"] = _compare
    if isinstance(sys.stdout, TextIOWrapper):  # class and file names may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    with reporting():
        (own.get(name) or getattr(swin_mm, name))(**arguments)
