"""How a runner is set up: its device, processes, model, log and hooks."""

import itertools
import logging
import multiprocessing
import os
import platform
import warnings
from contextlib import AbstractContextManager, ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine.config import Config
from mmengine.dist import is_distributed
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from mmengine.visualization import Visualizer
from torch import nn

import swin_mm
from swin_mm import weights
from swin_mm.data import SplitRecord
from swin_mm.engine import distributed
from swin_mm.engine.console import Console
from swin_mm.engine.stopping import StopRequest, explaining_shortages
from swin_mm.errors import UserError
from swin_mm.models.devices import amp_dtype, autocast, choose_device

_run_numbers = itertools.count()


def wants_amp(config: Config) -> bool:
    """The stock tools' `--amp` flags only change the optimiser wrapper's type."""
    wrapper = config.get("optim_wrapper") or {}
    return bool(config.get("amp")) or "AmpOptimWrapper" in str(wrapper.get("type"))


class BaseRunner(mmengine.runner.Runner):
    """mmengine's `Runner` with a quick and quiet start, on CPUs as on GPUs."""

    record: Any  # a `RunRecord`, while it trains
    splits: SplitRecord | None = None  # by default, the continued or tested checkpoint's

    def __init__(self, model: Any, work_dir: str | Path, **options: Any) -> None:
        try:
            Path(work_dir).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"cannot create {work_dir}: {error.strerror}; change --work-dir"
            ) from None
        if config := options.get("cfg"):
            options["cfg"] = config = deepcopy(
                config if isinstance(config, Config) else Config(config)
            )
            # mmengine would run yapf over the config at each of its several mentions.
            object.__setattr__(config, "_format_python_code", False)
        options["launcher"] = distributed.find_launcher(options.get("launcher", "none"))
        # Loggers, scopes and visualisers are shared by name, which must not repeat in a process.
        if number := next(_run_numbers):
            options["experiment_name"] = f"{options.get('experiment_name') or 'run'}_{number}"
        self.console, self.stop_request = Console(), StopRequest()
        self.cleanup = ExitStack()  # closed when `train`, `val` or `test` ends
        with explaining_shortages():
            super().__init__(model, os.fspath(work_dir), **options)
        self._load_from: str | None = os.fspath(self._load_from) if self._load_from else None
        self.amp_dtype = None
        if wants_amp(self.cfg):
            asked = (self.cfg.get("optim_wrapper") or {}).get("dtype", self.cfg.get("amp_dtype"))
            self.amp_dtype = amp_dtype(self.device, asked)
            if self.amp_dtype is None:
                self.logger.warning(f"--amp is off: this {self.device.type} has no fast bfloat16")

    @property
    def network(self) -> Any:
        """The model itself, inside any wrappers."""
        return weights.unwrap(self.model)

    def say(self, message: str) -> None:
        """Log a line, and show it on the console too."""
        with self.console.aloud():
            self.logger.info(message)

    def autocast(self) -> AbstractContextManager:
        return autocast(self.device, self.amp_dtype)

    # What mmengine's constructor calls, in its order.

    def setup_env(self, env_cfg: dict) -> None:
        if self.distributed and not is_distributed():
            distributed.join_processes(
                self.launcher, self.cfg.get("device"), env_cfg.get("dist_cfg", {})
            )
        # Only now, when each process is on its own GPU, may one be touched.
        self.device = choose_device(self.cfg.get("device"))
        if self.device.type == "cuda":
            if not self.distributed and self.device.index is not None:
                torch.cuda.set_device(self.device)
            self.device = torch.device("cuda", torch.cuda.current_device())
        # mmengine would force the workers' start method on the whole process.
        processes = dict(env_cfg.get("mp_cfg", {}))
        self.start_method = processes.get("mp_start_method", "fork")
        processes["mp_start_method"] = multiprocessing.get_start_method(allow_none=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting (OMP|MKL)_NUM_THREADS")
            super().setup_env({**env_cfg, "mp_cfg": processes})

    def set_randomness(
        self, seed: int | None, diff_rank_seed: bool = False, deterministic: bool = False
    ) -> None:
        """Processes share one seed: each batch draws from its own position in the run."""
        if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**32):
            raise UserError(f"the seed must be a whole number from 0 to 2^32 - 1, not {seed!r}")
        super().set_randomness(seed, deterministic=deterministic)

    def build_logger(self, log_level: int | str = "INFO", **options: Any) -> MMLogger:
        options.setdefault("log_file", str(Path(self.work_dir, f"{self.timestamp}.log")))
        logger = super().build_logger(log_level, **options)
        if log_level not in ("DEBUG", logging.DEBUG):
            logger.handlers[0] = self.console
        for handler in logger.handlers[1:]:  # a full disk gets one message, not a trace a line
            handler.handleError = lambda record: None
        return logger

    def _log_env(self, env_cfg: dict) -> None:
        """mmengine's report runs the compilers to ask for their versions."""
        self.logger.info(
            f"swin_mm {swin_mm.__version__}, torch {torch.__version__}, mmengine "
            f"{mmengine.__version__}, Python {platform.python_version()}, {platform.machine()}; "
            f"{self.world_size} x {self.device}, {torch.get_num_threads()} threads, seed "
            f"{self.seed}\nConfig:\n{self.cfg.pretty_text}"
        )

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        if isinstance(visualizer, dict):
            visualizer = visualizer | {"name": self.experiment_name}
        return super().build_visualizer(visualizer)

    def build_model(self, model: Any) -> nn.Module:
        with warnings.catch_warnings():  # mmseg says these of its own defaults
            warnings.filterwarnings("ignore", "``build_loss``|Default ``avg_non|For binary segm")
            return super().build_model(model)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        """Place the model; it is wrapped once it has its weights, and only for training."""
        if self.world_size == 1 or self.device.type == "cpu":  # SyncBN needs several GPUs
            model = revert_sync_batchnorm(model)
        elif implementation := self.cfg.get("sync_bn"):
            model = convert_sync_batchnorm(model, implementation)
        return model.to(self.device)

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        hooks = dict(hooks or {})
        self._checkpoint_settings = dict(hooks.get("checkpoint", {"interval": 1}) or {})
        if not (hooks.get("visualization") or {}).get("draw"):
            hooks.pop("visualization", None)  # mmseg's warns that it is idle
        super().register_default_hooks(hooks | {"checkpoint": None})

    def dump_config(self) -> None:
        """Nothing is written until the work directory is known to be this run's."""
