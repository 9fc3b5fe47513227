"""Recognise a state_dict's layout and rewrite it: mmdet's for Swin, the authors' for Shuffle."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Weights = dict[str, Tensor]
Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# Each foreign layout is first rewritten in Microsoft's names, and that in ours.
_MICROSOFT: list[Rule] = [
    (r"^patch_embed\.proj\.", "patch_embed.projection."),
    (r"^layers\.", "stages."),
    (r"\.attn\.", ".attn.w_msa."),
    (r"\.mlp\.fc1\.", ".ffn.layers.0.0."),
    (r"\.mlp\.fc2\.", ".ffn.layers.1."),
]
_TIMM: list[Rule] = [
    (r"^layers_", "layers."),  # features_only models
    (r"^layers\.(\d+)\.downsample\.", lambda m: f"layers.{int(m[1]) - 1}.downsample."),
]
_TORCHVISION: list[Rule] = [
    (r"^features\.0\.0\.", "patch_embed.proj."),
    (r"^features\.0\.2\.", "patch_embed.norm."),
    (r"^features\.(\d*[13579])\.", lambda m: f"layers.{int(m[1]) // 2}.blocks."),
    (r"^features\.(\d+)\.", lambda m: f"layers.{int(m[1]) // 2 - 1}.downsample."),
    (r"\.mlp\.0\.", ".mlp.fc1."),
    (r"\.mlp\.3\.", ".mlp.fc2."),
]
_TRANSFORMERS: list[Rule] = [  # the names on disk, and those that version 5 uses in memory
    (r"^(swin(v2)?\.)?(encoder\.)?", ""),
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.", "patch_embed."),
    (r"^hidden_states_norms\.stage(\d+)\.", lambda m: f"norm{int(m[1]) - 1}."),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.attention\.(self|relative_position_bias)\.", ".attn."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
]
_TRANSFORMERS_HEADS: list[Rule] = [
    (r"\.batch_norm\.", ".bn."),
    (r"_head\.classifier\.", "_head.conv_seg."),
]

# A layout is known by the name of its first convolution, under any prefix.
_STEMS = {
    "OpenMMLab": r"patch_embed\.projection\.weight",
    "Shuffle": r"to_token\.conv1\.0\.weight",
    "Microsoft": r"patch_embed\.proj\.weight",
    "torchvision": r"features\.0\.0\.weight",
    "transformers": r"(?:swin(?:v2)?\.)?embeddings\.patch_embeddings\.projection\.weight",
}
_STEM = re.compile(
    r"(?P<prefix>|.*?\.)(?:" + "|".join(f"(?P<{name}>{key})" for name, key in _STEMS.items()) + ")"
)


class LayoutError(ValueError):
    """The weights cannot be used. The text completes a sentence begun by the file's name."""


@dataclass
class Converted:
    layout: str
    backbone: Weights  # in our names, without a prefix
    others: Weights  # necks and heads, under their full names


def find_backbones(weights: Mapping[str, object]) -> dict[str, str]:
    """The layout of each backbone in `weights`, by its prefix."""
    matches = (_STEM.fullmatch(key) for key in weights if key.endswith(".weight"))
    return {match["prefix"]: str(match.lastgroup) for match in matches if match}


def is_head(key: str) -> bool:
    """Whether `key` belongs to a detector or segmentor. An ImageNet classifier is plain `head`."""
    return re.search(r"(^|\.)(neck|\w+_head)\.", key) is not None


def convert(weights: Weights, prefix: str, layout: str) -> Converted:
    """Split off the backbone under `prefix` and rewrite it, less ImageNet's head and final norm."""
    backbone = {
        key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)
    }
    others = {key: value for key, value in weights.items() if not key.startswith(prefix)}
    if any(key.endswith(".logit_scale") for key in backbone):
        raise LayoutError("holds a Swin V2, and swin_mm implements Swin V1. Use V1 weights.")
    if layout == "Microsoft" and not any(
        key.startswith("layers.0.downsample.") for key in backbone
    ):
        layout, backbone = (
            "timm",
            _rename(backbone, _TIMM),
        )  # timm merges at a stage's start, not its end
    elif layout == "torchvision":
        backbone = _rename(backbone, _TORCHVISION)
    elif layout == "transformers":
        backbone, others = (
            _fuse_qkv(_rename(backbone, _TRANSFORMERS)),
            _rename(others, _TRANSFORMERS_HEADS),
        )
    if layout not in ("OpenMMLab", "Shuffle"):
        backbone = _rename(backbone, _MICROSOFT)
        backbone |= {
            key: _unfold_order(value) for key, value in backbone.items() if ".downsample." in key
        }
    # mmpretrain's classifiers call their final norm norm3, as dense models call their last output
    # norm.
    classifier = (
        r"(head|norm|norm3)\."
        if any(key.startswith("head.") for key in others)
        else r"(head|norm)\."
    )
    return Converted(
        layout,
        {key: value for key, value in backbone.items() if not re.match(classifier, key)},
        others,
    )


def _rename(weights: Weights, rules: list[Rule]) -> Weights:
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        if key in renamed:
            raise LayoutError(
                f"holds two tensors for {key}, under names from different libraries. Keep one."
            )
        renamed[key] = value
    return renamed


def _fuse_qkv(weights: Weights) -> Weights:
    """Stack q, k and v. An incomplete or misshapen triple stays, to be reported as a mismatch."""
    for key in [key for key in weights if ".attn.q." in key]:
        keys = [key.replace(".attn.q.", f".attn.{part}.") for part in "qkv"]
        if weights[key].ndim and all(
            part in weights and weights[part].shape == weights[key].shape for part in keys
        ):
            weights[key.replace(".attn.q.", ".attn.qkv.")] = torch.cat(
                [weights.pop(part) for part in keys]
            )
    return weights


def _unfold_order(tensor: Tensor) -> Tensor:
    """Reorder patch merging's inputs. The shapes agree either way, so a mistake raises no error."""
    if tensor.ndim == 0 or tensor.shape[-1] % 4:
        return tensor  # misshapen: reported with the other mismatches
    # (..., dx, dy, C) -> (..., C, dy, dx)
    return tensor.unflatten(-1, (2, 2, tensor.shape[-1] // 4)).transpose(-1, -3).flatten(-3)
