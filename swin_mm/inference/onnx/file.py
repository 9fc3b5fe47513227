"""Our ONNX files: what their metadata holds, and running them."""

import ast
import json
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor, nn

from swin_mm import weights
from swin_mm.errors import UserError, require_access
from swin_mm.inference.preprocessing import Normaliser, Pipeline, only_resizes, pipeline_steps
from swin_mm.models import family_of
from swin_mm.registry import MODELS

_KEY = "swin_mm"
_KEPT = "dataset_meta", "splits", "min_score"  # of a checkpoint's `meta`


def is_onnx(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def require(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        remedy = "pip install onnx onnxruntime onnxscript"
        if sys.version_info >= (3, 15):
            remedy = f"ONNX Runtime has no build for Python 3.15 yet. On 3.14, {remedy}"
        raise UserError(f"ONNX files need {package}. {remedy}") from error


def describe(path: Path, config: Config, source: Mapping[str, Any]) -> None:
    """Add metadata to a file: JSON for other programs, and a checkpoint's `meta` for this one."""
    meta, dataset_meta = (
        {key: source[key] for key in _KEPT if key in source},
        source["dataset_meta"],
    )
    weights.stamp(meta, config)
    weights.stamp(meta, weights.stored_config({"meta": meta}))  # only what testing needs
    public = {
        "task": family_of(config).task,
        "classes": dataset_meta["classes"],
        "class_ids": dataset_meta["class_ids"],
        "preprocessing": {"steps": pipeline_steps(config), **Normaliser(config.model).describe()},
        "postprocessing": config.model.get("test_cfg"),
        "bands": Pipeline(config).bands,
        "tile": config.get("tile"),
        "min_score": meta.get("min_score"),
    }
    onnx = require("onnx")
    graph = onnx.load(path)
    # Configs tell tuples from lists, which JSON cannot.
    onnx.helper.set_model_props(
        graph, {k: json.dumps(v) for k, v in public.items()} | {_KEY: repr(meta)}
    )
    onnx.save(graph, path)


def read(path: Path, *, to_predict: bool = False) -> tuple[Config, dict[str, Any]]:
    """A config whose model runs the file, and a checkpoint with its `meta` and no weights."""
    require_access(path)
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the path.")
    onnx = require("onnx")
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False)
        meta = ast.literal_eval({entry.key: entry.value for entry in graph.metadata_props}[_KEY])
        contents = {"state_dict": {}, "meta": {"dataset_meta": meta["dataset_meta"], **meta}}
        config = Config(meta[_KEY]["config"])
        builds = not (to_predict and only_resizes(config))
    except Exception as error:  # protobuf's own, or whatever the text makes the parser raise
        raise UserError(
            f"{path} is damaged, or is not a file that `swin-mm export` wrote. Export it again."
        ) from error
    checkpoint = weights.checkpoint.Checkpoint(contents, path)
    weights.checkpoint.stamp_of(checkpoint)  # refuses a later format
    if builds:  # vetting imports mmdet's or mmseg's models, which takes seconds
        config = Config(weights.stored_config(checkpoint))
    config.model = dict(type="swin_mm.OnnxModel", path=str(path), exported=config.model)
    return config, checkpoint


@MODELS.register_module()
class OnnxModel(nn.Module):
    """A family's graph in ONNX Runtime. `exported` is the model's config that it came from."""

    def __init__(
        self, path: str | Path, device: str | None = None, exported: Any = None, **changes: Any
    ) -> None:
        super().__init__()
        if changes:
            raise UserError(f"The model in {path} is fixed. Change its config and export it again.")
        runtime = require("onnxruntime")
        has_cuda = "CUDAExecutionProvider" in runtime.get_available_providers()
        kind, _, index = (device or ("cuda" if has_cuda else "cpu")).partition(":")
        if kind != "cpu" and not (kind == "cuda" and has_cuda):
            raise UserError(
                f"This ONNX Runtime cannot use '{device}'. "
                "Use --device cpu, or install onnxruntime-gpu for cuda."
            )
        providers = [("CUDAExecutionProvider", {"device_id": index or "0"})] * (kind == "cuda")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # errors are raised too
        try:
            self._session = runtime.InferenceSession(
                path, options, [*providers, "CPUExecutionProvider"]
            )
        except Exception as error:  # its exceptions share no base class
            raise UserError(f"ONNX Runtime cannot load {path}: {error}") from error

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        names = [each.name for each in self._session.get_inputs()]
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(array) for array in self._session.run(None, feed)]
