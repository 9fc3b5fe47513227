"""Put a checkpoint's weights into a model: every tensor is accounted for before any is copied."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.model import BaseTTAModel, is_model_wrapper
from torch import nn

from swin_mm.errors import UserError, some
from swin_mm.log import log
from swin_mm.registry import families
from swin_mm.weights.adapt import adapt_stem, carry_rows, resize_bias_table
from swin_mm.weights.checkpoint import Source, dataset_meta, name_of, read_checkpoint
from swin_mm.weights.layouts import LayoutError, Weights, convert, find_backbones, is_head

# Buffers that follow from the architecture, and so are neither read nor required.
_DERIVED = (".relative_position_index", ".attn_mask")
_STEMS = ("patch_embed.projection.weight", "to_token.conv1.0.weight")
_OUTPUT_NORM = re.compile(r"norm\d\.")


def is_backbone_only(checkpoint: Mapping[str, Any]) -> bool:
    """Whether it holds a backbone or an ImageNet classifier, as against a detector or segmentor."""
    return not any(map(is_head, read_checkpoint(checkpoint)["state_dict"]))


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside distributed and test-time-augmentation wrappers."""
    while is_model_wrapper(module) or isinstance(module, BaseTTAModel):
        module = module.get_submodule("module")
    return module


def load_weights(
    module: nn.Module,
    source: Source | Mapping[str, Any],
    *,
    fine_tune: bool = False,
    prefix: str | None = None,
) -> None:
    """Load a backbone or whole model from any known layout, or raise `UserError` and load nothing.

    A backbone takes its part of any checkpoint, and its bias tables and stem are adapted to its
    window and channels. A whole model must match exactly, unless `fine_tune` is set: then it may
    take a backbone alone, adapted likewise, or a model trained on other classes (by count, or by
    `module.dataset_meta`), of whose class layers it keeps the rows of the names that they share.
    `prefix` picks one part of the checkpoint, as in mmengine's `Pretrained`.
    """
    checkpoint = read_checkpoint(source)
    module = unwrap(module)
    state = module.state_dict()
    try:
        plan = _Plan(module, state, checkpoint, fine_tune, prefix)
        plan.verify()
    except LayoutError as error:
        raise UserError(f"{name_of(checkpoint)} {error}") from None
    state.update(plan.given)
    module.load_state_dict(state)
    notes = "".join(f"; {note}" for note in dict.fromkeys(plan.notes))
    log(f"{name_of(checkpoint)}: loaded {len(plan.given)} tensors{notes}")


class _Plan:
    """The tensors that a model wants and those that a checkpoint gives, under the model's names."""

    def __init__(
        self,
        module: nn.Module,
        state: Weights,
        checkpoint: dict[str, Any],
        fine_tune: bool,
        prefix: str | None,
    ) -> None:
        self.wanted = _stored(state)
        self.given = _stored(checkpoint["state_dict"])
        if prefix:
            self.given = _under(self.given, prefix)
        self.notes: list[str] = []
        for key, tensor in self.given.items():
            unusual = tensor.is_meta or tensor.is_quantized or tensor.is_nested
            if unusual or tensor.layout != torch.strided:
                raise LayoutError(f"holds no ordinary values for {key}. Use unquantised weights.")
        if backbones := find_backbones(self.wanted):
            self._place_backbone(*next(iter(backbones.items())), fine_tune)
        theirs = class_names(dataset_meta(checkpoint))
        ours = class_names(getattr(module, "dataset_meta", None))
        if fine_tune:
            self._settle_mask_head()
            self._renew_class_layers(module, theirs, ours)
        elif theirs != ours and sorted(theirs) == sorted(ours):
            raise LayoutError(
                f"numbers its classes {some(theirs)}, and the data numbers them {some(ours)}. "
                "List the dataset's classes in the checkpoint's order."
            )

    def _place_backbone(self, home: str, family: str, fine_tune: bool) -> None:
        """Convert the checkpoint's backbone and move it to `home`, the prefix of the model's."""
        found = find_backbones(self.given)
        if not found:
            raise LayoutError(
                "holds no Swin or Shuffle Transformer in a known layout (it has "
                f"{some(list(self.given))}). Check that it is the file you meant."
            )
        # MoBY saves its trained encoder beside a momentum copy.
        prefix = next((key for key in (home, "encoder.") if key in found), next(iter(found)))
        if len(found) > 1 and prefix not in (home, "encoder."):
            raise LayoutError(
                f"holds several backbones ({some(list(found))}). Pick one with init_cfg's `prefix`."
            )
        theirs, ours = (
            "Shuffle" if name == "Shuffle" else "Swin" for name in (found[prefix], family)
        )
        if theirs != ours:
            raise LayoutError(
                f"holds a {theirs} Transformer, and the model has a {ours} Transformer. "
                f"Use {ours} weights or a {theirs} model."
            )
        whole = any(map(is_head, self.given))
        converted = convert(self.given, prefix, found[prefix])
        self.notes.append(f"{converted.layout} layout")
        self.given = {home + key: value for key, value in converted.backbone.items()}
        wants_heads = any(not key.startswith(home) for key in self.wanted)
        if wants_heads and (
            whole or self.wanted.keys() <= self.given.keys() | converted.others.keys()
        ):
            self.given |= converted.others
        elif wants_heads and not fine_tune:
            raise LayoutError(
                "holds a backbone but no trained heads. Train from it with `--weights` first."
            )
        else:
            self._keep_to_backbone(home, wants_heads)
        if fine_tune or not wants_heads:
            self._adapt(home)

    def _keep_to_backbone(self, home: str, wants_heads: bool) -> None:
        """Ask for the backbone alone, and for its output norms only where both sides have them."""
        self.wanted = {key: value for key, value in self.wanted.items() if key.startswith(home)}
        self.notes += ["new by design: neck and heads"] * wants_heads
        given, wanted = (
            {key.rpartition(".")[0] for key in side} for side in (self.given, self.wanted)
        )
        one_sided = {
            name for name in given ^ wanted if _OUTPUT_NORM.fullmatch(f"{name.removeprefix(home)}.")
        }
        self._leave_out(one_sided)
        self.notes += ["new by design: output norms"] * bool(one_sided & wanted)

    def _adapt(self, home: str) -> None:
        """Fit bias tables to the model's window, and the stem to its input channels."""
        for key, old in self.given.items():
            new = self.wanted.get(key)
            if new is None or new.shape == old.shape or new.ndim != old.ndim or not old.numel():
                continue
            if key.endswith(".relative_position_bias_table") and old.shape[1] == new.shape[1]:
                before, after = math.isqrt(len(old)), math.isqrt(len(new))
                if before % 2 and before**2 == len(old):
                    self.given[key] = resize_bias_table(old, after)
                    self.notes.append(
                        f"bias tables resized from window {before // 2 + 1} to {after // 2 + 1}"
                    )
            elif key.removeprefix(home) in _STEMS and old[:, 0].shape == new[:, 0].shape:
                self.given[key] = adapt_stem(old, new.shape[1])
                self.notes.append(f"stem adapted from {old.shape[1]} to {new.shape[1]} channels")

    def _settle_mask_head(self) -> None:
        """A detector with masks may start one without, and the reverse."""
        given, wanted = (
            {key.rpartition(".")[0] for key in side if "roi_head.mask_head." in key}
            for side in (self.given, self.wanted)
        )
        if bool(given) != bool(wanted):
            self._leave_out(given | wanted)
            self.notes.append("new by design: mask head" if wanted else "mask head not needed")

    def _renew_class_layers(self, module: nn.Module, theirs: list[str], ours: list[str]) -> None:
        layers, resized = set(), False
        known = {name: one for kind in families() for name, one in kind.class_layers.items()}
        for key in self.wanted.keys() & self.given.keys():
            layer = key.rpartition(".")[0]
            head, _, name = layer.rpartition(".")
            if name in known and not getattr(module.get_submodule(head), known[name].unless, False):
                layers.add(layer)
                resized |= self.wanted[key].shape[:1] != self.given[key].shape[:1]
        if not (layers and (resized or (theirs and ours and theirs != ours))):
            return
        names = ", ".join(sorted({layer.rpartition(".")[2] for layer in layers}))
        if not (shared := [name for name in ours if name in theirs]):
            self._leave_out(layers)
            self.notes.append(f"new by design, since the classes differ: {names}")
            return
        for key in self.wanted.keys() & self.given.keys():
            if (layer := key.rpartition(".")[0]) in layers:
                kind = known[layer.rpartition(".")[2]]
                self.given[key] = carry_rows(self.given[key], self.wanted[key], theirs, ours, kind)
        self.notes.append(f"{names} keep their rows for {some(shared)}")
        for kind, side in (("new classes", ours), ("dropped, as the data lacks them", theirs)):
            if rest := [name for name in side if name not in shared]:
                self.notes.append(f"{kind}: {some(rest)}")

    def _leave_out(self, layers: set[str]) -> None:
        for side in (self.wanted, self.given):
            for key in [key for key in side if key.rpartition(".")[0] in layers]:
                del side[key]

    def verify(self) -> None:
        pairs = [
            (key, self.given[key], tensor)
            for key, tensor in self.wanted.items()
            if key in self.given
        ]
        faults = {
            "missing": [
                key
                for key in self.wanted
                if key not in self.given and "num_batches_tracked" not in key
            ],
            "left over": [key for key in self.given if key not in self.wanted],
            "of another shape": [
                f"{key} is {tuple(old.shape)} for {tuple(new.shape)}"
                for key, old, new in pairs
                if old.shape != new.shape
            ],
            "not floating-point": [
                key
                for key, old, new in pairs
                if new.is_floating_point() and not old.is_floating_point()
            ],
        }
        if any(faults.values()):
            lines = "".join(
                f"\n  {len(keys)} {fault}: {some(keys)}" for fault, keys in faults.items() if keys
            )
            raise LayoutError(
                f"does not fit the model. Its tensors:{lines}\n"
                "Use the model that these weights were trained in (head, backbone size, window "
                "and classes), or weights made for this model."
            )
        if broken := [key for key, old, _ in pairs if not old.float().isfinite().all()]:
            raise LayoutError(
                f"holds NaN or infinity in {some(broken)}. "
                "Its training diverged: use an earlier checkpoint."
            )


def _stored(weights: Mapping[str, Any]) -> Weights:
    return {
        key: value
        for key, value in weights.items()
        if torch.is_tensor(value) and not key.endswith(_DERIVED)
    }


def _under(weights: Weights, prefix: str) -> Weights:
    prefix = prefix.removesuffix(".") + "."
    part = {
        key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)
    }
    if not part:
        raise LayoutError(
            f"holds nothing under the prefix {prefix!r}. Correct or remove init_cfg's `prefix`."
        )
    return part


def class_names(meta: Mapping[str, Any] | None) -> list[str]:
    """Class names to compare: releases write both 'potted_plant' and 'potted plant'."""
    return [
        str(name).replace("_", " ").strip().casefold() for name in (meta or {}).get("classes") or ()
    ]
