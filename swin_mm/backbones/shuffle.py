"""Shuffle Transformer (Huang et al., 2021), with the authors' parameter names, at any size."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import build_norm_layer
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
from swin_mm.ops.attention import Backend
from swin_mm.ops.conv import accelerate
from swin_mm.ops.cpu import matmul
from swin_mm.ops.cpu.strided import halving_conv3x3
from swin_mm.ops.dispatch import fuses
from swin_mm.ops.tokens import RELU6, by_position, in_strips, patches, project, project_after
from swin_mm.registry import MODELS

MakeNorm = Callable[[int], nn.Module]
_STEM_CHANNELS = 32  # for every model size


class Stem(nn.Module):
    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        middle = _STEM_CHANNELS
        self.conv1 = nn.ModuleList([nn.Conv2d(in_channels, middle, 3, 2, 1), norm(middle)])
        self.conv2 = nn.ModuleList([nn.Conv2d(middle, channels, 3, 2, 1), norm(channels)])
        self.conv3 = nn.Conv2d(channels, channels, 1)

    def forward(self, images: Tensor, kernels: bool) -> Tensor:
        x = channels_last(images.contiguous(memory_format=torch.channels_last))
        convolution: Any
        for convolution, norm in (self.conv1, self.conv2):
            if kernels and fuses(x, norm, convolution):
                x = halving_conv3x3(channels_first(x), convolution.weight, convolution.bias)
            else:
                x = convolution(channels_first(x))
            x = F.relu6(normalise(norm, channels_last(x), kernels), inplace=True)
        return channels_last(self.conv3(channels_first(x)))


class Downsampling(nn.Module):
    def __init__(self, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.norm = norm(channels)
        self.reduction = nn.Conv2d(channels, 2 * channels, 2, stride=2, bias=False)

    def forward(self, x: Tensor, kernels: bool) -> Tensor:
        _, height, width, _ = x.shape
        x = normalise(self.norm, x, kernels)
        # On a CPU, a convolution's weight gradient takes ten times as long as this product's.
        if kernels and fuses(x, self.norm, self.reduction):
            weight = by_position(self.reduction.weight.flatten(1))
            return matmul.linear(patches(x).flatten(3), weight)
        x = channels_first(x)
        # Odd sides round up. Padding follows the norm, so it stays out of the statistics.
        if torch.compiler.is_exporting() or height % 2 or width % 2:
            x = F.pad(x, (0, width % 2, 0, height % 2))
        return channels_last(self.reduction(x))


class ShuffleAttention(WindowAttention):
    hide_pads = True

    def __init__(self, channels: int, *args: Any, **options: Any) -> None:
        super().__init__(channels, *args, **options)
        self.to_qkv = nn.Conv2d(channels, 3 * channels, 1, bias=False)
        self.proj = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        qkv = project(self.to_qkv, x.flatten(0, 2))
        return project(self.proj, self.attend(x, qkv, None)).view_as(x)


class Mlp(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(channels, hidden, 1)
        self.fc2 = nn.Conv2d(hidden, channels, 1)

    def _tokens(self, tokens: Tensor) -> Tensor:
        return project_after(RELU6, (project(self.fc1, tokens),), self.fc2)

    def forward(self, x: Tensor) -> Tensor:
        return in_strips(self._tokens, x.flatten(0, 2), self.fc1.out_channels).view_as(x)


class ShuffleBlock(nn.Module):
    """Three residual branches: attention, the neighbour-window connection and the MLP."""

    def __init__(
        self,
        channels: int,
        hidden: int,
        attention: ShuffleAttention,
        drop: float,
        norm: MakeNorm,
        neighbour_window: bool,
        neighbour_norm: bool,
    ) -> None:
        super().__init__()
        self.drop, window = drop, attention.window
        self.norm1, self.attn = norm(channels), attention
        self.norm2 = norm(channels) if neighbour_window and neighbour_norm else None
        self.local = None
        if neighbour_window:
            self.local = nn.Conv2d(channels, channels, window, padding=window // 2, groups=channels)
        self.norm3, self.mlp = norm(channels), Mlp(channels, hidden)

    def forward(self, x: Tensor) -> Tensor:
        drop = self.drop if self.training else 0.0
        attention, mlp = self.attn, self.mlp
        first = self.norm1, attention.to_qkv, attention.proj
        last = self.norm3, mlp.fc1, mlp.fc2
        if attention.has_kernel and fuses(x, *first) and fuses(x, *last):
            from swin_mm.ops.cpu import branches  # loads numba

            bias, layout = attention.bias_and_layout(x)
            x = branches.add_attention(x, first, drop, bias, layout, attention.scale)
            return branches.add_mlp(self.connect(x), last, drop, gelu=False)
        x = self.connect(add_branch(x, attention, normalise(self.norm1, x, False), drop))
        return add_branch(x, mlp, normalise(self.norm3, x, False), drop)

    def connect(self, x: Tensor) -> Tensor:
        """Add the neighbour-window connection."""
        if self.local is None:
            return x
        if self.norm2 is not None and self.attn.has_kernel and fuses(x, self.norm2, self.local):
            from swin_mm.ops.cpu import fused_norm

            return fused_norm.add_depthwise(x, self.norm2, self.local)
        source = x if self.norm2 is None else normalise(self.norm2, x, False)
        return x + channels_last(self.local(channels_first(source)))


class ShuffleStage(nn.Module):
    def __init__(self, downsampling: Downsampling | None, blocks: list[ShuffleBlock]) -> None:
        super().__init__()
        self.patch_partition = downsampling
        # The authors keep blocks in pairs: one regular, one shuffled.
        self.layers = nn.ModuleList(
            nn.ModuleList(blocks[j : j + 2]) for j in range(0, len(blocks), 2)
        )


@MODELS.register_module()
class ShuffleTransformer(Backbone):
    """Maps NCHW images to a tuple of NCHW maps at strides 4, 8, 16 and 32.

    The arguments are `SwinTransformer`'s where they apply, and also:

    Args:
        shuffle: Whether odd blocks take their windows as a grid across the whole map.
        neighbour_window: Whether blocks have the depthwise neighbour-window convolution.
        neighbour_norm: Whether a BatchNorm precedes it, as in the released model.
        norm_cfg: BatchNorm's config, `dict(type='BN')` by default, or with 'SyncBN'.
        norm_eval: Whether BatchNorm keeps its stored statistics during training.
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
        shuffle: bool = True,
        neighbour_window: bool = True,
        neighbour_norm: bool = True,
        position_bias: bool = True,
        norm_cfg: dict | None = None,
        norm_eval: bool = False,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        drop_path_rate: float = 0.1,
        frozen_stages: int = -1,
        with_cp: bool = False,
        attention: Backend = "auto",
        pretrained: str | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(
            depths=depths,
            num_heads=num_heads,
            out_indices=out_indices,
            drop_path_rate=drop_path_rate,
            frozen_stages=frozen_stages,
            with_cp=with_cp,
            pretrained=pretrained,
            init_cfg=init_cfg,
            norm_eval=norm_eval,
        )
        if neighbour_window and window_size % 2 == 0:
            raise UserError(
                f"the neighbour-window connection needs an odd window_size, not {window_size}"
            )
        norm_cfg = norm_cfg or dict(type="BN")
        if norm_cfg.get("type") not in ("BN", "BN2d", "SyncBN"):
            raise UserError(f"ShuffleTransformer's norm_cfg must be BN or SyncBN, not {norm_cfg}")

        def norm(channels: int) -> nn.Module:
            return build_norm_layer(norm_cfg, channels)[1]

        self.num_features = [embed_dims * 2**i for i in range(len(depths))]
        self.kernels = attention != "torch"
        self.to_token = Stem(in_channels, embed_dims, norm)
        if self.kernels:
            accelerate(self.to_token.conv3)
        for i, channels in enumerate(self.num_features):
            drop = drop_path_rate * i / max(len(depths) - 1, 1)  # constant within a stage
            hidden, blocks = int(mlp_ratio * channels), []
            for j in range(depths[i]):
                window_attention = ShuffleAttention(
                    channels,
                    num_heads[i],
                    window_size,
                    "shuffled" if shuffle and j % 2 else "regular",
                    position_bias=position_bias,
                    backend=attention,
                )
                blocks.append(
                    ShuffleBlock(
                        channels,
                        hidden,
                        window_attention,
                        drop,
                        norm,
                        neighbour_window,
                        neighbour_norm,
                    )
                )
            downsampling = Downsampling(channels // 2, norm) if i else None
            self.add_module(f"stage{i + 1}", ShuffleStage(downsampling, blocks))
        for i in out_indices:
            self.add_module(f"norm{i}", norm(self.num_features[i]))
        self.freeze()

    def stem_and_stages(self) -> list[Any]:
        stages = (getattr(self, f"stage{i + 1}") for i in range(len(self.num_features)))
        return [self.to_token, *stages]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        stem, *stages = self.stem_and_stages()
        x, maps = stem(images, self.kernels), []
        for i, stage in enumerate(stages):
            if stage.patch_partition is not None:
                x = stage.patch_partition(x, self.kernels)
            for pair in stage.layers:
                for block in pair:
                    x = self.run_block(block, x)
            if i in self.out_indices:
                maps.append(channels_first(normalise(getattr(self, f"norm{i}"), x, self.kernels)))
        return tuple(maps)
