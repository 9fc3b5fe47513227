"""Route mmengine's checkpoint handling through `swin_mm.weights`.

Every file is opened as data. A model with one of our backbones also gets converted, strict loading;
any other model keeps stock key handling.
"""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import wrapt

from swin_mm.errors import UserError
from swin_mm.palette import class_colours

# True while a runner loads the `load_from` that training starts from.
_fine_tuning = ContextVar("fine_tuning", default=False)


def _our_backbones(model: Any) -> list[Any]:
    def ours(cls: type) -> bool:
        return cls.__module__.startswith("swin_mm.backbones.") and hasattr(cls, "init_weights")

    return [module for module in model.modules() if any(map(ours, type(module).__mro__))]


def _argument(args: tuple, kwargs: dict, index: int, name: str) -> Any:
    return args[index] if len(args) > index else kwargs.get(name)


@wrapt.when_imported("mmengine.runner.checkpoint")
def _open_as_data(module: ModuleType) -> None:
    """Current torch refuses mmengine's own local files, while its URL loader unpickles freely."""

    def load_from_swin_mm(filename: str, map_location: Any = None) -> Any:
        from swin_mm.weights.checkpoint import open_checkpoint

        return open_checkpoint(filename, map_location)

    module.CheckpointLoader.register_scheme(
        ("", "http://", "https://"), load_from_swin_mm, force=True
    )
    vars(module)["load_from_http"] = load_from_swin_mm  # torchvision:// and the like call it

    @wrapt.patch_function_wrapper(module, "CheckpointLoader.load_checkpoint")
    def _drop_config_text(wrapped: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
        """`Runner.resume` executes the text in `meta["config"]`, which mmdet 2 wrote."""
        checkpoint = wrapped(*args, **kwargs)
        if isinstance(checkpoint, dict) and isinstance(checkpoint.get("meta"), dict):
            checkpoint["meta"].pop("config", None)
        return checkpoint

    @wrapt.patch_function_wrapper(module, "load_state_dict")
    def _load_state_dict(wrapped: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
        """EMAHook fills its copy of the model through this."""
        model = _argument(args, kwargs, 0, "module")
        if not _our_backbones(model):
            return wrapped(*args, **kwargs)
        from swin_mm.weights import load_weights

        state_dict = _argument(args, kwargs, 1, "state_dict")
        return load_weights(model, {"state_dict": state_dict}, fine_tune=_fine_tuning.get())


def _load_to_model(wrapped: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
    """Stock loading only warns of tensors that it skips, and then scores random weights."""
    model, checkpoint = (
        _argument(args, kwargs, 0, "model"),
        _argument(args, kwargs, 1, "checkpoint"),
    )
    if not _our_backbones(model):
        return wrapped(*args, **kwargs)
    import re

    from swin_mm import weights

    read = weights.read_checkpoint(checkpoint)
    for pattern, replacement in _argument(args, kwargs, 4, "revise_keys") or ():
        read["state_dict"] = {
            re.sub(pattern, replacement, k): v for k, v in read["state_dict"].items()
        }
    weights.load_weights(model, read, fine_tune=_fine_tuning.get())
    if found := weights.dataset_meta(read):  # the stock apis read this, and require `meta`
        colours = class_colours(len(found.get("classes", ()))).tolist()
        read["meta"]["dataset_meta"] = {"palette": list(map(tuple, colours))} | found
    return read


def _load_strictly(module: ModuleType) -> None:
    if not isinstance(module._load_checkpoint_to_model, wrapt.FunctionWrapper):
        wrapt.wrap_function_wrapper(module, "_load_checkpoint_to_model", _load_to_model)


for _importer in (  # each holds its own reference, if it was imported before us
    "mmengine.runner.checkpoint",
    "mmengine.runner.runner",
    "mmengine.infer.infer",
    "mmdet.apis.det_inferencer",
    "mmseg.apis.mmseg_inferencer",
):
    wrapt.register_post_import_hook(_load_strictly, _importer)


@wrapt.when_imported("mmengine.model.weight_init")
def _pretrained(module: ModuleType) -> None:
    @wrapt.patch_function_wrapper(module, "PretrainedInit.__call__")
    def _initialise(wrapped: Callable, init: Any, args: tuple, kwargs: dict) -> None:
        """A whole model's `init_cfg` is a start for training, as `load_from` is."""
        model = _argument(args, kwargs, 0, "module")
        if not _our_backbones(model):
            return wrapped(*args, **kwargs)
        from swin_mm.weights import load_weights

        load_weights(model, init.checkpoint, fine_tune=True, prefix=init.prefix)
        if hasattr(model, "_params_init_info"):
            module.update_init_info(model, init_info=init._get_init_info())


@wrapt.when_imported("mmengine.runner.runner")
def _start_training(module: ModuleType) -> None:
    @wrapt.patch_function_wrapper(module, "Runner._init_model_weights")
    def _initialise(wrapped: Callable, runner: Any, args: tuple, kwargs: dict) -> None:
        """Stock fetches ImageNet weights even when a checkpoint is about to replace them."""
        resumes = runner._resume and module.find_latest_checkpoint(runner.work_dir)
        if runner._load_from or resumes:
            for backbone in _our_backbones(runner.model):
                backbone.init_cfg = None
        runner._starts_training = True
        wrapped(*args, **kwargs)

    @wrapt.patch_function_wrapper(module, "Runner.load_or_resume")
    def _load(wrapped: Callable, runner: Any, args: tuple, kwargs: dict) -> None:
        """`load_from` may leave new layers when training starts, but not when testing does."""
        training = vars(runner).pop("_starts_training", False)
        loop = runner._train_loop if training else runner._test_loop
        if hasattr(loop, "dataloader") and _our_backbones(runner.model):
            from swin_mm.weights import unwrap

            metainfo = getattr(loop.dataloader.dataset, "metainfo", {})
            vars(unwrap(runner.model)).setdefault("dataset_meta", metainfo)
        token = _fine_tuning.set(training and not runner._resume)
        try:
            wrapped(*args, **kwargs)
        finally:
            _fine_tuning.reset(token)


@wrapt.when_imported("mmengine.infer.infer")
def _config_as_data(module: ModuleType) -> None:
    @wrapt.patch_function_wrapper(module, "BaseInferencer._init_model")
    def _init_model(wrapped: Callable, _: Any, args: tuple, kwargs: dict) -> Any:
        """Given weights alone, an inferencer executes the config text that they hold."""
        cfg, source = _argument(args, kwargs, 0, "cfg"), _argument(args, kwargs, 1, "weights")
        if not cfg:
            from swin_mm.weights import read_checkpoint, stored_config

            stored = stored_config(read_checkpoint(source), text=True)
            if stored is None:
                raise UserError(f"{source} holds no config. Give the model's config file too.")
            cfg.update(stored)
        return wrapped(*args, **kwargs)
