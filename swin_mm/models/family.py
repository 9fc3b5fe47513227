"""What the rest of the package may ask about a model, and how its family is found."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np
from mmengine import registry as root
from torch import Tensor

from swin_mm.config_parts import type_name
from swin_mm.data import DatasetInfo
from swin_mm.errors import UserError
from swin_mm.registry import MODELS, families

type Task = Literal["instance", "box", "semantic"]
type Graph = Callable[..., Sequence[Tensor]]
_SCOPES = "mmdet", "mmseg"


class ClassLayer(NamedTuple):
    """A layer with outputs for each class."""

    spare: int = 0  # rows after the classes', such as the background's
    tells_count: bool = False  # whether it has just one row for each class
    unless: str = ""  # the attribute by which its head says that all classes share the rows
    by_class: bool = False  # whether a class's rows lie together, and not one in each anchor's


class Plan(NamedTuple):
    """What the recipe has settled when it asks a family to adapt its model."""

    data: DatasetInfo
    start: Mapping[str, Any] | None  # the whole model that training starts from
    size: int  # the side of a training crop
    sides: np.ndarray  # of the training objects, as the network sees them
    usual: float  # objects in a crop
    most: int
    halves: bool  # whether mosaics also show the objects at about half their size


@dataclass
class Rates:
    """A family's part of the optimiser's settings, for two images a step."""

    rate: float = 6e-4
    backbone: float = 0.25  # its multiple of the rate
    power: float = 1.0  # of the decay to zero
    multiples: dict[str, float] = field(default_factory=dict)  # by a part of a parameter's name
    muon: dict[str, float] = field(default_factory=dict)  # gains in fresh layers; the longest wins


class Family:
    """A model's config, with what its kind of architecture means by it."""

    scope: str  # the library whose registries the config's bare type names belong to
    types: tuple[str, ...] = ()  # the model classes that it covers, with their subclasses
    refused: tuple[str, ...] = ()  # but for these, which predict something else
    class_layers: Mapping[str, ClassLayer] = {}
    classless: tuple[str, ...] = ()  # parts whose `num_classes` is not the dataset's

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    def covers(cls, name: str, model: Mapping[str, Any]) -> bool:
        """Whether it knows `model`, of which `name` is the class or a base class."""
        return name in cls.types

    @property
    def task(self) -> Task:
        raise NotImplementedError

    def heads(self) -> list[dict[str, Any]]:
        """The parts of the config whose `num_classes` is the dataset's."""

        def search(part: Any) -> Iterator[dict[str, Any]]:
            if isinstance(part, dict):
                yield from [part] * ("num_classes" in part)
                part = [value for key, value in part.items() if key not in self.classless]
            for item in part if isinstance(part, list | tuple) else ():
                yield from search(item)

        return list(search(self.model))

    @property
    def classes(self) -> int | None:
        """How many the config gives it."""
        return next((head["num_classes"] for head in self.heads()), None)

    def set_classes(self, count: int) -> None:
        for head in self.heads():
            head["num_classes"] = count

    def count_classes(self, state: Mapping[str, Tensor]) -> int | None:
        """The number of classes that weights were trained on, where their shapes tell."""
        for key, bias in state.items():
            *parts, name, kind = "", "", *key.split(".")
            layer = self.class_layers.get(name, ClassLayer())
            if layer.tells_count and kind == "bias" and not {*parts} & {*self.classless}:
                return bias.numel() - layer.spare if bias.numel() > 1 else None
        return None

    def adapt(self, plan: Plan) -> None:
        """Change the config for a short run on the plan's data. The classes are set already."""
        raise UserError(
            f"--data has no recipe for {type_name(self.model)}. Choose a model from "
            "`swin-mm list`, or put the dataset into this config"
        )

    def rates(self, pretrained: bool) -> Rates:
        return Rates()

    def graph(self, module: Any) -> Graph | None:
        """Prediction by tensor operations alone, which is what an ONNX file holds, if it has it."""
        return None


def find_family(config: Any) -> Family | None:
    """The family of the config's model: the most special one that covers its nearest class."""
    if not (model := config.get("model")):
        raise UserError("the config has no `model`; give a model's name or its whole config")
    model = model.get("module") or model.get("exported") or model  # inside TTA, or an ONNX file
    for name in _lineage(model, config.get("default_scope")):
        if found := [kind for kind in families() if kind.covers(name, model)]:
            return max(found, key=lambda kind: len(kind.__mro__))(model)
        if any(name in kind.refused for kind in families()):
            break
    return None


def family_of(config: Any) -> Any:
    if family := find_family(config):
        return family
    raise UserError(
        f"swin_mm knows detectors and segmentors, and takes {type_name(config['model'])} for "
        "neither. tools/train.py and tools/test.py may still run its config"
    )


def _lineage(model: Mapping[str, Any], scope: str | None) -> Iterator[str]:
    """The names of the model's class and its bases. A stored config's text is never imported."""
    yield (name := type_name(model))
    kind = model.get("type")
    for owner in [scope] if scope else _SCOPES:
        if owner in _SCOPES:
            import_module(f"{owner}.registry")
        for registry in (root.MODELS.children.get(owner, MODELS), MODELS, root.MODELS):
            registry.import_from_location()
            kind = kind if isinstance(kind, type) else registry.module_dict.get(name)
    yield from (base.__name__ for base in getattr(kind, "__mro__", ()))
