"""ONNX export of the prediction code itself, kept only if ONNX Runtime then agrees with torch."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from swin_mm.config_parts import type_name
from swin_mm.errors import UserError
from swin_mm.files import atomic_path
from swin_mm.inference.loading import ModelName, resolve
from swin_mm.inference.onnx import file as onnx_file
from swin_mm.inference.preprocessing import Normaliser
from swin_mm.log import log
from swin_mm.models import family_of
from swin_mm.models.building import build_model
from swin_mm.models.family import Graph

OPSET = 20
TRACED_SIZE = (160, 224)
# Smaller and larger than the traced size on both axes; the last fills 7×7 windows exactly.
CHECKED_SIZES = ((37, 61), (291, 125), (224, 448))
TOLERANCE = 1e-3  # of a score, and of the largest logit
_TIES = 0.1  # the share of detections that may differ because rounding broke a tie in NMS
_ENOUGH = 10  # detections for a comparison to mean something
_OUTPUTS = {
    "semantic": ["logits"],
    "box": ["boxes", "scores", "labels"],
    "instance": ["boxes", "scores", "labels", "masks"],
}


class _Graph(nn.Module):
    """What the file computes."""

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.model, self.graph = model, graph

    def forward(
        self,
        image: Tensor,
        image_size: Tensor | None = None,
        scale: Tensor | None = None,
        min_score: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        return tuple(
            self.graph(image, *(x for x in (image_size, scale, min_score) if x is not None))
        )


def export(checkpoint: str | Path, out: str | Path, *, model: ModelName | None = None) -> Path:
    """Write a model as an ONNX file for images of any size, with its classes and preprocessing."""
    out = Path(out).expanduser()
    if not onnx_file.is_onnx(out) or out.is_dir():
        raise UserError(f"--out must name a file that ends in .onnx, and {out} does not.")
    if onnx_file.is_onnx(checkpoint):
        raise UserError(f"{checkpoint} is already an ONNX file. Give its checkpoint.")
    for package in ("onnxruntime", "onnx", "onnxscript"):
        onnx_file.require(package)
    if out.exists():
        try:
            onnx_file.read(out, to_predict=True)
        except UserError:
            raise UserError(
                f"{out} would be overwritten, and swin_mm did not write it. Choose another --out."
            ) from None
    config, contents = resolve(checkpoint, model)
    family = family_of(config)
    task, normalise = family.task, Normaliser(config.model)
    if type_name(config.model.backbone) == "SwinTransformer":  # tracing freezes the stock padding
        config.model.backbone.type = "swin_mm.SwinTransformer"
    module = build_model(config, contents)
    if not (forward := family.graph(module)):
        raise UserError(
            "Only the models of `swin-mm list` with their usual heads can be exported, "
            f"and this {config.model.type} is none of them. `swin-mm predict` still runs it."
        )
    graph = _Graph(module, forward).eval()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(out) as draft, torch.no_grad():
            _trace(graph, _example(TRACED_SIZE, normalise, task), task, draft)
            onnx_file.describe(draft, config, contents["meta"])
            session = onnx_file.OnnxModel(draft, "cpu")
            cases = [(size, _example(size, normalise, task)) for size in CHECKED_SIZES]
            if task != "semantic":  # no detections at all is a case of its own
                size, example = cases[0]
                cases.append((size, (*example[:-1], torch.tensor(1.0))))
            for size, example in cases:
                if fault := _compare(graph, session, example):
                    raise UserError(
                        f"The exported model is wrong at {size[1]}×{size[0]}, so {out} was not "
                        f"written: {fault}. Predict with the checkpoint instead."
                    )
            del session
    except OSError as error:
        raise UserError(f"Cannot write {out} ({error}). Choose another --out.") from error
    sizes = ", ".join(f"{width}×{height}" for height, width in CHECKED_SIZES)
    log(f"{out}: ONNX Runtime agrees with torch at {sizes}")
    return out


def _example(size: tuple[int, int], normalise: Normaliser, task: str) -> tuple[Tensor, ...]:
    """The graph's inputs for a picture of coloured blotches, with a `min_score` of 0."""
    coarse = np.random.default_rng(size).integers(
        0, 256, (size[0] // 8, size[1] // 8, normalise.channels), np.uint8
    )
    image = normalise(cv2.resize(coarse, size[::-1]))
    if task == "semantic":
        return (image,)
    return image, torch.tensor(size).float(), torch.tensor(size[::-1]) / 200, torch.tensor(0.0)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's warnings guess at what `_compare` then measures."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _trace(graph: _Graph, example: tuple[Tensor, ...], task: str, path: Path) -> None:
    """torch.export may guard against small sizes. ONNX drops guards, so `_compare` tries some."""
    shapes = {2: "height", 3: "width"}, *[None] * (len(example) - 1)
    try:
        with _quietly():
            program = torch.onnx.export(
                graph,
                example,
                dynamic_shapes=shapes,
                opset_version=OPSET,
                input_names=["image", "image_size", "scale", "min_score"][: len(example)],
                output_names=_OUTPUTS[task],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(
            f"torch cannot export this model ({reason}). Predict with the checkpoint."
        ) from error
    assert program is not None
    ir = onnx_file.require("onnx_ir")
    axes = (
        {2: "rows", 3: "columns"}
        if task == "semantic"
        else {0: "instances", 1: "rows", 2: "columns"}
    )
    for output in program.model.graph.outputs:  # in place of the formulas for their sizes
        sides = enumerate(output.shape or ())
        output.shape = ir.Shape([n if isinstance(n, int) else axes.get(i) for i, n in sides])
    # Each node carries a stack trace, with this machine's paths.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    program.save(path, external_data=False)


def _compare(
    graph: _Graph, session: onnx_file.OnnxModel, example: tuple[Tensor, ...]
) -> str | None:
    """How ONNX Runtime differs from torch on the example, if it does."""
    differ = _compare_logits if len(example) == 1 else _compare_detections
    inputs, expected = _revealing(graph, example)
    try:
        found = session(*inputs)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        return f"ONNX Runtime fails ({error})"
    fault = differ(expected, found)
    if fault and differ(expected, graph(inputs[0] * (1 + 1e-6), *inputs[1:])):
        return f"{fault}, since these weights magnify rounding errors, in torch too"
    return fault


def _revealing(
    graph: _Graph, example: tuple[Tensor, ...]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Inputs and torch's outputs. A trained detector needs a low bar to see objects here."""
    if len(example) == 1 or example[-1] >= 1:
        return example, graph(*example)
    for min_score in torch.tensor([0.01, 1e-4, 1e-6, 0.0]):  # 0 at once would flood NMS
        inputs = (*example[:-1], min_score)
        if len((outputs := graph(*inputs))[0]) >= _ENOUGH:
            break
    return inputs, outputs


def _compare_logits(expected: tuple[Tensor, ...], found: Sequence[Tensor]) -> str | None:
    if expected[0].shape != found[0].shape:
        return f"its logits have shape {tuple(found[0].shape)}, not {tuple(expected[0].shape)}"
    error = (expected[0] - found[0]).abs().max() / expected[0].abs().max().clamp(min=1e-12)
    return None if error <= TOLERANCE else f"its logits are off by {error:.2g} of the largest"


def _compare_detections(expected: tuple[Tensor, ...], found: Sequence[Tensor]) -> str | None:
    """Order may differ among near-equal scores, so each detection is looked for among all."""
    (boxes, scores, labels, *masks), (boxes2, scores2, labels2, *masks2) = expected, found
    same = labels[:, None] == labels2
    same &= (scores[:, None] - scores2).abs() <= TOLERANCE
    same &= ((boxes[:, None] - boxes2).abs() <= 0.1).all(dim=2)
    if masks:
        for i, j in same.nonzero():
            same[i, j] = (masks[0][i] - masks2[0][j]).abs().max() <= 10 * TOLERANCE
    agreed, most = int(same.any(dim=1).sum()), max(len(scores), len(scores2))
    return None if agreed >= (1 - _TIES) * most else f"only {agreed} of {most} detections agree"
