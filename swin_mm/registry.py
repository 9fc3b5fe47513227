"""Our registries, children of mmengine's. Configs name their entries `swin_mm.<Class>`."""

from importlib import import_module
from typing import Any

from mmengine import registry as root


class LazyRegistry(root.Registry):
    """Imports a class's module when its name is first asked for.

    mmengine imports every location at once, which would load mmdet's models for a
    segmentation run and mmseg's for a detection run.
    """

    def __init__(self, parent: root.Registry, *packages: str) -> None:
        super().__init__(parent.name, parent=parent, scope="swin_mm", locations=list(packages))
        self.declared: dict[str, str] = {}

    def declare(self, module: str, *names: str) -> None:
        """Record that importing `module` registers `names`."""
        self.declared.update(dict.fromkeys(names, module))

    def get(self, key: str) -> Any:
        self.import_from_location()
        if isinstance(key, str) and (module := self.declared.get(key.removeprefix("swin_mm."))):
            import_module(module)
        return super().get(key)


MODELS = LazyRegistry(root.MODELS, "swin_mm.backbones", "swin_mm.heads", "swin_mm.inference")
BACKBONES = MODELS
DATASETS = LazyRegistry(root.DATASETS, "swin_mm.data")
TRANSFORMS = LazyRegistry(root.TRANSFORMS, "swin_mm.data")
METRICS = LazyRegistry(root.METRICS, "swin_mm.evaluation")
OPTIM_WRAPPER_CONSTRUCTORS = LazyRegistry(root.OPTIM_WRAPPER_CONSTRUCTORS, "swin_mm.engine")
OPTIMIZERS = LazyRegistry(root.OPTIMIZERS, "swin_mm.engine")
RUNNERS = LazyRegistry(root.RUNNERS, "swin_mm.engine")
FAMILIES = root.Registry("family", scope="swin_mm", locations=["swin_mm.models"])


def families() -> list[Any]:
    """Every `swin_mm.models.Family`."""
    FAMILIES.import_from_location()
    return list(FAMILIES.module_dict.values())
