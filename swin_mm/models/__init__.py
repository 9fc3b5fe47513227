"""A file for each family of architectures; building a model; devices."""

import pkgutil
from importlib import import_module

from swin_mm.models.family import Family, family_of, find_family

__all__ = ["Family", "family_of", "find_family"]

for _module in pkgutil.iter_modules(__path__):  # each family registers itself
    import_module(f"{__name__}.{_module.name}")
