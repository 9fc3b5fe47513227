"""Stands in for `pkg_resources` and `pkgutil.find_loader`, which setuptools and Python dropped."""

from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import mmengine.config.config
import mmengine.utils.package_utils
import wrapt

# The distributions whose module has another name.
_MODULES = {package: module for module, package in mmengine.config.utils.MODULE2PACKAGE.items()}


def is_installed(package: str) -> bool:
    spec = find_spec(_MODULES.get(package, package))
    return spec is not None and spec.origin is not None


def get_installed_path(package: str) -> str:
    spec = find_spec(_MODULES.get(package, package))
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not installed")
    return str(Path(spec.origin).parent)


# `mmdet::` and `mmseg::` bases resolve through these.
for _holder in (mmengine.utils.package_utils, mmengine.utils, mmengine.config.config):
    vars(_holder).update(is_installed=is_installed, get_installed_path=get_installed_path)


@wrapt.when_imported("mmcv.utils.ext_loader")
@wrapt.when_imported("mmengine.utils.dl_utils.misc")
def _find_compiled_ops(module: ModuleType) -> None:
    """Both use `pkgutil` only to ask whether `mmcv._ext` exists."""
    vars(module)["pkgutil"] = SimpleNamespace(find_loader=find_spec)
