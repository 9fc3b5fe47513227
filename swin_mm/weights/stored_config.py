"""The config inside a checkpoint, cut down to what testing and prediction need and vetted as data.

To OpenMMLab a config is a program: a `type` is imported or passed to `eval`, and several arguments
name files to unpickle or to write. So only known sections are taken, a `type` must be a registered
class, and the model and pipelines may hold no text but single words, which name no file or module.
"""

import ast
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from swin_mm.config_parts import datasets_in, each
from swin_mm.errors import UserError
from swin_mm.weights.checkpoint import name_of, stamp_of

_VISUALIZERS = {"mmdet": "DetLocalVisualizer", "mmseg": "SegLocalVisualizer"}
_SCOPES = "mmdet", "mmseg", "mmengine", "swin_mm"  # mmseg's Mask2Former has parts of mmdet's
_BARE_DATASETS = {"mmdet": "BaseDetDataset", "mmseg": "BaseSegDataset"}
_MODEL_REGISTRIES = ("MODELS", "TASK_UTILS")
# Other datasets and metrics may unpickle the files that they are given.
_DATASETS = re.compile(r"swin_mm\.\w+Dataset|(mm\w+\.)?(Coco|ADE20K|BaseSeg)Dataset")
_METRICS = re.compile(r"(swin_mm\.|mm\w+\.)?(Coco|IoU)Metric")
_TYPE_KEYS = ("type", "resize_type", "conv_type")  # each ends up in `Registry.get`
_PADDINGS = ("constant", "edge", "reflect", "symmetric", "replicate", "circular", "zero", "zeros")
# Keys whose `type` is not looked up in a registry but passed to eval or getattr.
_OPS = {"nms": ("nms", "soft_nms"), "roi_layer": ("RoIAlign", "RoIPool")}
# Registered classes that evaluate, import or download what an argument names.
_UNSAFE = re.compile(
    r"mm(det|seg|cv)\..*\.(camera_motion_compensation|d2_wrapper|language_models|atss_vlfusion_head"
    r"|text_transformers|text_encoder|timm_backbone|vpd|rfsearch)\..*|.*\.(Albu|LoadBiomedical\w+)"
)
# Keys that read or write files, and that testing and prediction can do without.
_CLEARED = {
    *("init_cfg", "pretrained", "backend_args", "file_client_args", "proposal_file"),
    *("outfile_prefix", "output_dir", "collect_dir"),
}
_WORD = re.compile(r"[\w-]*")


class _Refused(ValueError):
    """The text completes the sentence "The config in FILE ..."."""


def stored_config(checkpoint: Mapping[str, Any], *, text: bool = False) -> dict[str, Any] | None:
    """The config that `stamp` stored, safe to build, or None for other people's files.

    It holds `model`, `test_dataloader`, `test_evaluator`, their `val_` twins, the test and TTA
    pipelines and a default loop and visualizer: no training data, hooks, imports or `init_cfg`.
    An unknown dataset keeps only its pipeline and loses its evaluator.
    With `text`, an unstamped checkpoint gives the config text that mmengine stored, parsed, not
    run.
    """
    try:
        if stamped := stamp_of(checkpoint):
            return _vet(stamped["config"])
        source = checkpoint.get("meta", {}).get("cfg") if text else None
        return None if source is None else _vet(parse_config(source))
    except _Refused as error:
        reason = str(error)
    except LookupError, TypeError, ValueError, AttributeError, SyntaxError, RecursionError:
        reason = "is damaged, or is not plain data"
    raise UserError(
        f"{name_of(checkpoint)}: its stored config {reason}, so it is not used. "
        "Give the model's config file yourself, with `--model`."
    )


def parse_config(source: str) -> dict[str, Any]:
    """Read `Config.pretty_text`: assignments of literals and `dict(...)`."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="dict"), args=[]):
                return {keyword.arg: value(keyword.value) for keyword in node.keywords}
            case ast.Call(func=ast.Name(id="dict"), args=[inner], keywords=[]):
                return dict(value(inner))
            case ast.Dict():
                return {
                    ast.literal_eval(key): value(item)  # type: ignore[arg-type]
                    for key, item in zip(node.keys, node.values, strict=True)
                }
            case ast.List() | ast.Tuple():
                return (list if isinstance(node, ast.List) else tuple)(map(value, node.elts))
        return ast.literal_eval(node)

    config = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]):
                config[name] = value(statement.value)
            case _:
                raise _Refused("holds Python code")
    return config


def _vet(stored: dict[str, Any]) -> dict[str, Any]:
    scope = stored.get("default_scope")
    if scope not in _VISUALIZERS:
        raise _Refused(f"has the scope {scope!r}")
    vetter = _Vetter(scope)
    config = {
        "default_scope": scope,
        "model": vetter.part(stored["model"], "model", _MODEL_REGISTRIES),
        "visualizer": {"type": _VISUALIZERS[scope], "name": "visualizer"},
    }
    if stored.get("tta_model"):
        config["tta_model"] = vetter.part(stored["tta_model"], "tta_model", _MODEL_REGISTRIES)
    for key in ("test_pipeline", "tta_pipeline"):
        if stored.get(key):
            config[key] = vetter.part(stored[key], key, ("TRANSFORMS",))
    config |= {key: stored[key] for key in ("tile", "uncapped") if isinstance(stored.get(key), int)}
    if stored.get("runner_type") == "swin_mm.Runner":
        config["runner_type"] = "swin_mm.Runner"
    if re.fullmatch(r"[\w/]+", str(stored.get("best_metric") or "")):
        config["best_metric"] = stored["best_metric"]
    for split in ("val", "test"):
        if stored.get(f"{split}_dataloader"):
            config |= vetter.evaluation(stored, split)
    return config


class _Vetter:
    def __init__(self, scope: str) -> None:
        self.scope = scope

    def evaluation(self, stored: dict[str, Any], split: str) -> dict[str, Any]:
        loader = stored[f"{split}_dataloader"]
        dataset, *others = datasets_in(loader)
        pipeline = self.part(dataset.get("pipeline", []), "pipeline", ("TRANSFORMS",))
        numbers = ("batch_size", "num_workers", "persistent_workers")
        vetted = {key: loader[key] for key in numbers if isinstance(loader.get(key), int)}
        vetted["sampler"] = {"type": "DefaultSampler", "shuffle": False}
        sections = {f"{split}_dataloader": vetted, f"{split}_cfg": {"type": f"{split.title()}Loop"}}
        if others or not _DATASETS.fullmatch(dataset["type"]):
            vetted["dataset"] = {"type": _BARE_DATASETS[self.scope], "pipeline": pipeline}
            return sections
        rest = {key: value for key, value in dataset.items() if key != "pipeline"}
        if rest.get("metainfo"):  # mmengine replaces text here by the lines of the file it names
            rest["metainfo"] = {k: v for k, v in rest["metainfo"].items() if not isinstance(v, str)}
        vetted["dataset"] = self.part(rest, "dataset", ("DATASETS",)) | {"pipeline": pipeline}
        evaluator = stored.get(f"{split}_evaluator") or {}
        if evaluator and all(_METRICS.fullmatch(one.get("type", "")) for one in each(evaluator)):
            sections[f"{split}_evaluator"] = self.part(evaluator, "evaluator", ("METRICS",))
        return sections

    def part(self, value: Any, key: Any, registries: tuple[str, ...]) -> Any:
        """A vetted copy of `value`, which stands under `key`."""
        if isinstance(value, dict):
            return self._section(value, key, registries)
        if type(value) in (list, tuple):
            return type(value)(self.part(item, key, registries) for item in value)
        if isinstance(value, str):
            if registries[0] in ("DATASETS", "METRICS"):  # these hold local paths and class names
                allowed = key == "classes" or "://" not in value
            elif key == "padding_mode":  # ConvModule asks the registry for any other
                allowed = value in _PADDINGS
            else:  # a list of pairs can become a dict
                allowed = bool(_WORD.fullmatch(value)) and value not in ("type", "_scope_")
            if not allowed:
                raise _Refused(f"names a file, address or module ({key}={value[:80]!r})")
        elif value is not None and type(value) not in (bool, int, float):
            raise TypeError(type(value))
        return value

    def _section(self, section: dict[Any, Any], name: Any, registries: tuple[str, ...]) -> dict:
        if section.get("_scope_", self.scope) not in _SCOPES:
            raise _Refused(f"has the scope {section['_scope_']!r}")
        vetted: dict[Any, Any] = {}
        for key, value in section.items():
            # mmengine writes keys into the run's config.py without escaping them.
            if not (type(key) is int or (type(key) is str and repr(key) == f"'{key}'")):
                raise _Refused(f"has the key {key!r}")
            if key in _TYPE_KEYS:
                vetted[key] = self._class(value, str(name), registries)
            elif (name, key) == ("backbone", "attention") and value in ("torch", "triton"):
                vetted[key] = "auto"  # a choice about the training machine, not about the model
            elif key in _CLEARED or (key == "class_weight" and isinstance(value, str)):
                vetted[key] = None
            else:
                vetted[key] = self.part(value, key, registries)
        return vetted

    def _class(self, name: str, key: str, registries: tuple[str, ...]) -> str:
        """`name`, if it is registered. `Registry.get` would import it if it were not."""
        if ops := _OPS.get(key.removesuffix("_cfg")):
            if name not in ops:
                raise _Refused(f"names the operation {name!r}")
            return name
        scope, _, bare = name.rpartition(".")
        owners = [scope] if scope else [self.scope, "mmengine"]
        for owner in (owner for owner in owners if owner in _SCOPES):
            for attribute in registries:
                registry = getattr(import_module(f"{owner}.registry"), attribute, None)
                if registry is None:
                    continue
                registry.import_from_location()
                if bare in getattr(registry, "declared", ()):
                    return name
                if found := registry.module_dict.get(bare):
                    if _UNSAFE.fullmatch(f"{found.__module__}.{found.__name__}"):
                        raise _Refused(f"names {name}, which can run code or fetch files")
                    return name
        raise _Refused(f"names {name[:80]!r}, which is not a registered class")
