"""Time swin_mm against stock mmdet and mmseg, and against other libraries where installed.

Prints Markdown tables, a row at a time, and exits with 1 if any outputs disagree.
"""

import argparse
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch
from benchmarks import agreement, complexity
from benchmarks.backbones import Backbone, MatrixProduct
from benchmarks.commands import Command
from benchmarks.fine_tuned import FineTuned
from benchmarks.harness import Contender, Settings, Workload
from benchmarks.models import DETECTION_SIZE, Prediction, TrainingStep
from benchmarks.scoring import CocoScoring

# Untimed and timed calls on a CPU. The least time leaves out a slow first one.
QUICK, SLOW, LONG, ONCE = (1, 9), (1, 3), (0, 4), (0, 1)
GPU_CALLS = 1, 20
Targets = dict[str, float | None]  # the speed-up that we aim for, by rival


@dataclass(frozen=True)
class Row:
    workload: Callable[[Settings, str], Workload]
    cpu: Targets
    gpu: Targets
    calls: tuple[int, int]
    check: Callable = agreement.values
    memory: tuple[float | None, float | None] = (None, None)  # targets: CPU, GPU
    ours: str = "swin_mm"
    tolerance: float = 1e-4
    amp: Targets = field(default_factory=dict)  # where a CPU's differ with --amp


def _predict(head: str, cpu: float, gpu: float, calls: tuple[int, int]) -> Row:
    check = (
        agreement.values if head in ("upernet", "mask2former-semantic") else agreement.detections
    )
    work = partial(Prediction, head)
    return Row(work, {"stock": cpu}, {"stock": gpu}, calls, check, amp={"stock": 2.5})


def _train(head: str, cpu: float, gpu: float, memory: float | None) -> Row:
    row = Row(partial(TrainingStep, head), {"stock": cpu}, {"stock": gpu}, LONG, amp={"stock": 2.5})
    # Rounding reorders near-tied proposals, after which a detector samples other ones.
    return replace(row, memory=(memory, None), tolerance=1e-4 if head == "upernet" else 2e-2)


_SWINS = "stock", "timm", "torchvision", "transformers"
_COMPILED: Targets = {"stock compiled": None, "timm compiled": None}
_FORWARD, _BOTH = partial(Backbone, False), partial(Backbone, True)
ROWS = {
    "upernet-predict": _predict("upernet", 4, 2, QUICK),
    "upernet-train": _train("upernet", 3.5, 2, 0.65),
    "mask-rcnn-predict": _predict("mask-rcnn", 2.7, 1.5, QUICK),
    "mask-rcnn-train": _train("mask-rcnn", 3, 1.5, 0.65),
    "cascade-predict": _predict("cascade-mask-rcnn", 3, 1.5, SLOW),
    "cascade-train": _train("cascade-mask-rcnn", 2, 1.5, None),
    "mask2former-predict": _predict("mask2former", 2, 2, SLOW),
    "mask2former-train": _train("mask2former", 1.5, 1.5, None),
    "mask2former-semantic-predict": _predict("mask2former-semantic", 2, 2, SLOW),
    "mask2former-semantic-train": _train("mask2former-semantic", 1.5, 1.5, None),
    "retinanet-predict": _predict("retinanet", 2, 2, SLOW),
    "retinanet-train": _train("retinanet", 1.5, 1.5, None),
    "fine-tuned": Row(FineTuned, {"OpenVINO": None}, {}, QUICK, tolerance=1e-3),
    "swin-forward": Row(_FORWARD, dict.fromkeys(_SWINS, 1.4), {"stock": 3, **_COMPILED}, QUICK),
    "swin-backward": Row(_BOTH, dict.fromkeys(_SWINS, 1.3), {"stock": 2}, QUICK, memory=(0.6, 0.5)),
    "shuffle-forward": Row(_FORWARD, {"swin_mm": 1}, {"swin_mm": 1}, QUICK, ours="swin_mm Shuffle"),
    "shuffle-backward": Row(_BOTH, {"swin_mm": 1}, {"swin_mm": 1}, QUICK, ours="swin_mm Shuffle"),
    "coco-scoring": Row(CocoScoring, {"stock": 10}, {}, LONG, agreement.identical),
} | {
    f"command-{verb}-{head}": Row(partial(Command, verb, head), {"stock": None}, {}, calls)
    for verb, calls in {"one": SLOW, "folder": ONCE, "test": ONCE, "train": ONCE}.items()
    for head in ("upernet", "mask-rcnn")
}
SECTIONS = "complexity", "scaling"
_PACKAGES = "torch numba mmengine mmdet mmsegmentation torchvision timm transformers openvino"


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*columns: str) -> None:
    print()
    line(*columns)
    line(*["---"] * len(columns))


def describe_machine(settings: Settings) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    cpu = (
        f"{names[0] if names else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"
    )
    gpu = f", {torch.cuda.get_device_name()}" if settings.device == "cuda" else ""
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES.split() if name in installed]
    print(f"{cpu}, {settings.threads} of {os.cpu_count()} threads{gpu}")
    print(f"Python {platform.python_version()}, {', '.join(versions)}")
    print(
        f"Swin-{settings.model_size.upper()}, {'bfloat16' if settings.amp else 'float32'}, "
        f"{settings.scale:g}× the usual image sides. "
        f"{'CPU' if settings.cpu_time else 'Wall-clock'} seconds: least (most)."
    )


def _spread(seconds: list[float]) -> str:
    return f"{min(seconds):.3g} ({max(seconds):.3g})"


def _target(target: float | None, met: bool) -> str:
    return "" if target is None else f" (target {target:g}: {'met' if met else 'MISSED'})"


def _memory(kind: str, ours: float | None, theirs: float | None, limit: float | None) -> str:
    if not (ours and theirs):
        return ""
    met = ours / theirs <= (limit or 0)
    return f"{kind} {ours:.0f} / {theirs:.0f} = {ours / theirs:.2f}{_target(limit, met)}"


def _share_of_peak(settings: Settings, seconds: float) -> str:
    product = MatrixProduct(settings, "")
    flops = complexity.backbone_flops(settings.model_size, product.scaled(DETECTION_SIZE))
    rate, peak = flops * (settings.batch or 1) / seconds, product.flops_per_second()
    return f"; {rate / peak:.0%} of the {peak / 1e9:.0f} GFLOP/s peak"


def compare(name: str, settings: Settings, repeats: int | None, peers: bool) -> bool:
    """Print a row's line for each rival, and return whether the outputs agreed."""
    row, on_gpu = ROWS[name], settings.device == "cuda"
    label = name if settings.batch is None else f"{name}, batch {settings.batch}"
    targets = {}
    on_cpu = row.cpu | row.amp if settings.amp else row.cpu
    for rival, target in (row.gpu if on_gpu else on_cpu).items():
        package = rival.split()[0].lower()
        if rival in ("stock", "swin_mm") or (peers and (package == "stock" or find_spec(package))):
            targets[rival] = target
        elif peers:
            line(label, rival, "", f"skipped: pip install {package}", "", "", "")
    if not targets:
        return True
    warm_ups, timed = GPU_CALLS if on_gpu else row.calls
    with ExitStack() as stack:
        sides = {
            side: stack.enter_context(closing(Contender(row.workload, settings, side)))
            for side in (row.ours, *targets)
        }
        for contender in sides.values():
            contender.started.result()
        rounds = [
            {side: contender.call("seconds") for side, contender in sides.items()}
            for _ in range(warm_ups + (repeats or timed))
        ][warm_ups:]
        kind = "saved" if row.workload is _BOTH else "peak"
        memory = {side: contender.call(f"{kind}_mib") for side, contender in sides.items()}
        outputs = {side: contender.call("output") for side, contender in sides.items()}

    agreed, ours = True, [times[row.ours] for times in rounds]
    tolerance = max(row.tolerance, 5e-2) if settings.amp else row.tolerance
    spread = _spread(ours) + (_share_of_peak(settings, min(ours)) if name == "swin-forward" else "")
    for rival, target in targets.items():
        theirs = [times[rival] for times in rounds]
        speedup = min(theirs) / min(ours)
        limit = row.memory[on_gpu] if rival == "stock" and settings.amp == on_gpu else None
        same, evidence = True, "not compared"
        if outputs[row.ours] and outputs[rival]:
            check = agreement.values if settings.amp and row.amp else row.check
            same, evidence = check(outputs[row.ours], outputs[rival], tolerance)
        agreed &= same
        line(
            label,
            "our Swin" if rival == "swin_mm" else rival,
            spread,
            _spread(theirs),
            f"{speedup:.2f}×{_target(target, speedup >= (target or 0))}",
            _memory(kind, memory[row.ours], memory[rival], limit),
            evidence if same else f"DIFFERENT: {evidence}",
        )
    return agreed


def show_complexity() -> None:
    table("Model", "Input", "Parameters, M", "Published", "Multiply-adds, G", "Published")
    for model, (size, millions, billions) in complexity.PUBLISHED.items():
        parameters, multiply_adds = complexity.count(model, size)
        counts = f"{parameters / 1e6:.1f}", millions, f"{multiply_adds / 1e9:.0f}", billions
        line(model, "{}×{}".format(*size), *counts)


def show_scaling(settings: Settings) -> None:
    """One prediction at each size, in growing order, so that each sets a new peak."""
    table("Row", "Input", "Seconds", "Per megapixel", "Peak MiB", "Added per megapixel")
    for name in ("upernet-predict", "mask-rcnn-predict"):
        with closing(Contender(ROWS[name].workload, settings, "swin_mm")) as contender:
            contender.call("seconds")
            previous = None
            for pixels in (1, 4, 10):
                height, width = contender.call("enlarge", pixels)
                seconds, peak = contender.call("seconds"), contender.call("peak_mib")
                area = height * width * (settings.batch or 1) / 1e6
                slope = f"{(peak - previous[1]) / (area - previous[0]):.0f}" if previous else ""
                times = f"{seconds:.3g}", f"{seconds / area:.3g}"
                line(name, f"{height}×{width}", *times, f"{peak:.0f}", slope)
                previous = area, peak


def _positive(kind: type) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive_number


def main(argv: list[str] | None = None) -> int:
    names = [*ROWS, *SECTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help=f"whole names or parts, such as 'train', of: {', '.join(names)}")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: bfloat16, batches 2 and 8")
    add("--amp", action="store_true", help="bfloat16 autocast on both sides")
    add("--repeats", type=_positive(int), help="timed calls (default: 3 to 9; 20 on a GPU)")
    add("--batch", type=_positive(int), help="default: 1 to predict, 2 to train")
    add("--scale", type=_positive(float), default=1.0, help="multiplies each side of the images")
    add("--model-size", choices="tsb", default="t")
    add("--attention", choices=["auto", "torch", "triton"], default="auto")
    add("--threads", type=_positive(int), default=torch.get_num_threads())
    add("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    add("--checkpoint", metavar="FILE", help="a fine-tuned model, for the fine-tuned row")
    add("--image", metavar="FILE", help="an image of its kind")
    add("--onnx", metavar="FILE", help="its export, if you have made it already")
    add("--no-peers", action="store_true", help="compare with mmdet and mmseg only")
    options = vars(parser.parse_args(argv))
    parts, repeats, peers = options.pop("rows"), options.pop("repeats"), not options.pop("no_peers")
    if unknown := [part for part in parts if not any(part in name for name in names)]:
        parser.error(f"no row is named {unknown[0]}; choose from {', '.join(names)}")
    chosen = [name for name in names if not parts or any(part in name for part in parts)]
    on_gpu = options["device"] == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; leave out --device to use the CPU")
    settings = Settings(**options | {"amp": options["amp"] or on_gpu})
    if settings.amp or settings.cpu_time:  # commands are timed by the clock, in float32
        chosen = [name for name in chosen if not name.startswith("command")]
    if not (settings.checkpoint and settings.image):
        if chosen == ["fine-tuned"]:
            parser.error("the fine-tuned row needs --checkpoint and --image")
        chosen = [name for name in chosen if name != "fine-tuned"]
    if settings.model_size != "t":  # they have a config for Swin-T alone
        chosen = [name for name in chosen if not name.startswith(("mask2former", "retinanet"))]
    if settings.model_size == "b":  # Mask R-CNN has no published Swin-B model
        chosen = [name for name in chosen if "mask-rcnn" not in name and name != "scaling"]

    torch.set_num_threads(settings.threads)
    describe_machine(settings)
    batches = [2, 8] if on_gpu and settings.batch is None else [settings.batch]
    runs = [(name, replace(settings, batch=n)) for name in chosen if name in ROWS for n in batches]
    if runs:
        table("Row", "Against", "Ours, s", "Theirs, s", "Speed-up", "MiB, ours / theirs", "Outputs")
    agreed = [compare(*run, repeats, peers) for run in runs]
    if "complexity" in chosen:
        show_complexity()
    if "scaling" in chosen:
        show_scaling(settings)
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main())
