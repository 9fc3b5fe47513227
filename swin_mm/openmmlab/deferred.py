"""Imports OpenMMLab's classes one at a time, when they are first named.

One class of mmseg's brings in every model of mmseg and mmdet, and through them scipy, pyplot,
torch's compiler, timm and transformers. That takes several times as long as a prediction.
"""

import ast
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import wrapt
from mmengine.registry import Registry

_PACKAGES = re.compile(
    r"(mmdet|mmseg)\..+|mmcv\.(cnn|ops)|mmengine\.(model|optim|runner).*|torchvision"
)
_COMMON = "mmengine.model", "mmcv.cnn.bricks", "mmcv.ops", "mmcv.transforms"  # fill the roots
_REGISTRATION = re.compile(r"register_module\([^)]*\)(?:\s+@\w+)*(?:\s+class \w+)?")
_homes: dict[str, dict[str, tuple[str, str]]] = {}  # package: {name: (module, its name there)}


class _Package(ModuleType):
    """A package whose `from ... import` lines wait until one of their names is read."""

    def __getattr__(self, name: str) -> Any:
        if name not in _homes[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        home, original = _homes[self.__name__][name]
        if home == self.__name__:
            return import_module(f"{home}.{original}")
        vars(self)[name] = getattr(__import__(home, fromlist=[original]), original)
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing the submodule `nms` must not hide the function of `from .nms import nms`."""
        home, _ = _homes[self.__name__].get(name, (self.__name__, name))
        if home == self.__name__ or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        package, tree = module.__name__, ast.parse(self.get_data(self.path))
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        _homes[package], module.__class__ = {}, _Package

        def run(lines: list[ast.stmt]) -> None:
            for line in lines:
                if isinstance(line, ast.If):
                    holds = eval(
                        compile(ast.Expression(line.test), self.path, "eval"), vars(module)
                    )
                    run(line.body if holds else line.orelse)
                elif not (isinstance(line, ast.ImportFrom) and _defer(line, package, used)):
                    exec(compile(ast.Module([line], []), self.path, "exec"), vars(module))

        run(tree.body)


def _defer(line: ast.ImportFrom, package: str, used: set[str]) -> bool:
    """Note where the line's names live, if they are the package's own and its code `used` none."""
    home = resolve_name("." * line.level + (line.module or ""), package)
    names = {alias.asname or alias.name: alias.name for alias in line.names}
    if "*" in names:
        names = {
            name: name for name in getattr(import_module(home), "__all__", _homes.get(home, ()))
        }
    if not (names and f"{home}.".startswith(f"{package}.") and used.isdisjoint(names)):
        return False
    _homes[package] |= {name: (home, original) for name, original in names.items()}
    return True


def _find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path) if _PACKAGES.fullmatch(name) else None
    if not (spec and spec.origin and spec.origin.endswith("__init__.py")):
        return None
    spec.loader = _Loader(name, spec.origin)
    return spec


@cache
def _registrations(package: str) -> list[tuple[str, set[str]]]:
    """Each module in `package`, with every word that its source may register."""
    root, found = Path(import_module(package).__path__[0]), []
    for path in sorted(root.rglob("*.py")):
        calls = " ".join(_REGISTRATION.findall(path.read_text("utf-8")))
        module = ".".join((package, *path.relative_to(root).with_suffix("").parts))
        found.append((module, set(re.findall(r"\w+", calls))))
    return found


def _register(registry: Registry, name: str) -> None:
    """Import whatever may be registered as `name`, so that `registry` answers as it would have."""
    scope = registry.scope
    own = [*registry._locations, f"{scope}.structures"] if scope in ("mmdet", "mmseg") else []
    for package in (*_COMMON, *own):
        for module, names in _registrations(package):
            if name in names:
                import_module(module)


class _Entries(dict):
    """A registry's `module_dict`: the classes imported so far, and by `get` any other."""

    def __init__(self, registry: Registry) -> None:
        super().__init__(registry._module_dict)
        self.registry = registry

    def get(self, name: str, default: Any = None) -> Any:
        _register(self.registry, name)
        return self.registry._module_dict.get(name, default)


def defer_imports() -> None:
    """Do so for the rest of this process. Registries can then be asked, but not listed.

    It suits only a process that runs none of a user's code.
    """
    sys.meta_path.insert(0, SimpleNamespace(find_spec=_find_spec))

    @wrapt.patch_function_wrapper(Registry, "get")
    def get(stock: Callable, registry: Registry, args: tuple, kwargs: dict) -> Any:
        scope, name = registry.split_scope_key(*args, **kwargs)
        if scope in (None, registry.scope):
            _register(registry, name)
        return stock(*args, **kwargs)

    Registry.module_dict = property(_Entries)
