"""Swin Transformer (Liu et al., 2021), with mmdet's parameter names and results."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_mm.backbones.base import (
    Backbone,
    WindowAttention,
    add_branch,
    channels_first,
    channels_last,
    normalise,
)
from swin_mm.errors import UserError
from swin_mm.openmmlab.config import refuse_authors_names
from swin_mm.ops.attention import Backend
from swin_mm.ops.conv import accelerate
from swin_mm.ops.cpu import matmul
from swin_mm.ops.dispatch import fuses
from swin_mm.ops.tokens import GELU, by_position, in_strips, patches, project_after, project_normed
from swin_mm.registry import MODELS

# Arguments that stock configs pass, with the values that this backbone implements.
_STOCK_ARGUMENTS: dict[str, list] = {
    "patch_size": [4],
    "patch_norm": [True],
    "drop_rate": [0],
    "attn_drop_rate": [0],
    "use_abs_pos_embed": [False],
    "act_cfg": [{"type": "GELU"}],
    "norm_cfg": [{"type": "LN"}, {"type": "LN", "requires_grad": True}],
}
# The first serves only the absolute position embedding; weights are always converted.
_WITHOUT_EFFECT = ("pretrain_img_size", "convert_weights")


def _pad_to_multiple(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple - size


class PatchEmbedding(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(in_channels, channels, 4, stride=4)
        self.norm = nn.LayerNorm(channels)

    def forward(self, images: Tensor, kernels: bool) -> Tensor:
        height, width = images.shape[2:]
        if torch.compiler.is_exporting() or height % 4 or width % 4:
            images = F.pad(images, (0, _pad_to_multiple(width, 4), 0, _pad_to_multiple(height, 4)))
        patches = self.projection(images.contiguous(memory_format=torch.channels_last))
        return normalise(self.norm, channels_last(patches), kernels)


class PatchMerging(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, x: Tensor, kernels: bool) -> Tensor:
        x, norm = patches(x), self.norm
        if kernels and fuses(x, norm, self.reduction):
            from swin_mm.ops.cpu import fused_norm  # loads numba

            weight, bias = by_position(norm.weight), by_position(norm.bias)
            reordered = SimpleNamespace(weight=weight, bias=bias, eps=norm.eps)
            x = fused_norm.normalise(reordered, x.flatten(3))
            return matmul.linear(x, by_position(self.reduction.weight))
        batch, height, width, _, _, channels = x.shape
        tokens = x.permute(0, 1, 2, 5, 3, 4).reshape(-1, 4 * channels)  # mmdet's order
        tokens = project_normed(norm, self.reduction, tokens, kernels)
        return tokens.view(batch, height, width, 2 * channels)


class SwinAttention(WindowAttention):
    hide_pads = False

    def __init__(self, channels: int, *args: Any, qkv_bias: bool, **options: Any) -> None:
        super().__init__(channels, *args, **options)
        self.qkv = nn.Linear(channels, 3 * channels, bias=qkv_bias)
        self.proj = nn.Linear(channels, channels)
        # mmdet stores the index, so our checkpoints carry it for mmdet's sake.
        self.register_buffer("relative_position_index", self.relative_position_index)

    def forward(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        qkv = project_normed(norm, self.qkv, x.flatten(0, 2), self.backend != "torch")
        # Swin pads with zeros after the norm, so a pad token's projection is just the bias.
        return self.proj(self.attend(x, qkv, self.qkv.bias)).view_as(x)


class SwinBlock(nn.Module):
    def __init__(self, channels: int, hidden: int, attention: SwinAttention, drop: float) -> None:
        super().__init__()
        self.drop = drop
        # The containers only give the parameters mmdet's names.
        self.norm1 = nn.LayerNorm(channels)
        self.attn = nn.ModuleDict({"w_msa": attention})
        self.norm2 = nn.LayerNorm(channels)
        layers = [nn.ModuleList([nn.Linear(channels, hidden)]), nn.Linear(hidden, channels)]
        self.ffn: Any = nn.ModuleDict({"layers": nn.ModuleList(layers)})

    def mlp(self, x: Tensor) -> Tensor:
        (expand,), reduce = self.ffn.layers
        kernels = self.attn["w_msa"].backend != "torch"

        def expanded(tokens: Tensor) -> Tensor:
            hidden = project_normed(self.norm2, expand, tokens, kernels)
            return project_after(GELU, (hidden,), reduce)

        return in_strips(expanded, x.flatten(0, 2), expand.out_features).view_as(x)

    def forward(self, x: Tensor) -> Tensor:
        drop = self.drop if self.training else 0.0
        attention: Any = self.attn["w_msa"]
        (expand,), reduce = self.ffn.layers
        first, second = (self.norm1, attention.qkv, attention.proj), (self.norm2, expand, reduce)
        if attention.has_kernel and fuses(x, *first) and fuses(x, *second):
            from swin_mm.ops.cpu import branches  # loads numba

            bias, layout = attention.bias_and_layout(x)
            x = branches.add_attention(x, first, drop, bias, layout, attention.scale)
            return branches.add_mlp(x, second, drop, gelu=True)
        x = add_branch(x, lambda kept: attention(kept, self.norm1), x, drop)
        return add_branch(x, self.mlp, x, drop)


class SwinStage(nn.Module):
    def __init__(self, blocks: list[SwinBlock], downsample: PatchMerging | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.downsample = downsample


@MODELS.register_module()
class SwinTransformer(Backbone):
    """Maps NCHW images to a tuple of NCHW maps at strides 4, 8, 16 and 32.

    The arguments are mmdet's, and also:

    Args:
        shift: Whether odd blocks shift their windows.
        position_bias: Whether attention has the relative position bias.
        attention: 'torch', 'triton', or 'auto' to choose.
    """

    def __init__(
        self,
        *,
        in_channels: int = 3,
        embed_dims: int = 96,
        depths: Sequence[int] = (2, 2, 6, 2),
        num_heads: Sequence[int] = (3, 6, 12, 24),
        window_size: int = 7,
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        shift: bool = True,
        position_bias: bool = True,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        drop_path_rate: float = 0.1,
        frozen_stages: int = -1,
        with_cp: bool = False,
        attention: Backend = "auto",
        pretrained: str | None = None,
        init_cfg: dict | None = None,
        **stock: Any,
    ) -> None:
        refuse_authors_names(stock)
        strides = [4] + [2] * (len(depths) - 1)
        usual = _STOCK_ARGUMENTS | {"strides": [tuple(strides), strides]}
        for name, value in stock.items():
            if name not in usual and name not in _WITHOUT_EFFECT:
                raise UserError(f"SwinTransformer has no argument {name!r}")
            if value not in usual.get(name, [value]):
                raise UserError(
                    f"SwinTransformer implements only {name}={usual[name][0]!r}, not {value!r}"
                )
        super().__init__(
            depths=depths,
            num_heads=num_heads,
            out_indices=out_indices,
            drop_path_rate=drop_path_rate,
            frozen_stages=frozen_stages,
            with_cp=with_cp,
            pretrained=pretrained,
            init_cfg=init_cfg,
        )
        self.num_features = [embed_dims * 2**i for i in range(len(depths))]
        self.kernels = attention != "torch"
        self.patch_embed = PatchEmbedding(in_channels, embed_dims)
        if self.kernels:
            accelerate(self.patch_embed)
        self.stages: Any = nn.ModuleList()
        for i, channels in enumerate(self.num_features):
            blocks = []
            for j in range(depths[i]):
                window_attention = SwinAttention(
                    channels,
                    num_heads[i],
                    window_size,
                    "shifted" if shift and j % 2 else "regular",
                    qkv_bias=qkv_bias,
                    scale=qk_scale,
                    position_bias=position_bias,
                    backend=attention,
                )
                drop = drop_path_rate * (sum(depths[:i]) + j) / max(sum(depths) - 1, 1)
                blocks.append(
                    SwinBlock(channels, int(mlp_ratio * channels), window_attention, drop)
                )
            merging = PatchMerging(channels) if i < len(depths) - 1 else None
            self.stages.append(SwinStage(blocks, merging))
        for i in out_indices:
            self.add_module(f"norm{i}", nn.LayerNorm(self.num_features[i]))
        self.freeze()

    def randomise(self) -> None:
        super().randomise()
        # With no bias, padding would reach LayerNorm as zeros, where its gradient is huge.
        self.patch_embed.projection.reset_parameters()

    def stem_and_stages(self) -> list[nn.Module]:
        return [self.patch_embed, *self.stages]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        x, maps = self.patch_embed(images, self.kernels), []
        for i, stage in enumerate(self.stages):
            for block in stage.blocks:
                x = self.run_block(block, x)
            if i in self.out_indices:
                maps.append(channels_first(normalise(getattr(self, f"norm{i}"), x, self.kernels)))
            if stage.downsample is not None:
                x = stage.downsample(x, self.kernels)
        return tuple(maps)
