"""What the two backbones share: the attention module, residuals, freezing and weights."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self, get_args

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from swin_mm.errors import UserError
from swin_mm.ops import dispatch
from swin_mm.ops.attention import Backend, window_attention
from swin_mm.ops.dispatch import TOKEN_LANES, fuses
from swin_mm.ops.norm import batch_norm
from swin_mm.ops.tokens import drop_path_mask
from swin_mm.ops.windows import Arrangement, Layout, bias_rows, window_layout

FROM_SWIN = "swin_mm.FromSwin"  # the type of an `init_cfg` that the runner carries out


class WindowAttention(nn.Module):
    """Attention within windows, with a learned bias per head for each relative position."""

    relative_position_index: Tensor
    hide_pads: bool

    def __init__(
        self,
        channels: int,
        heads: int,
        window: int,
        arrangement: Arrangement,
        *,
        position_bias: bool,
        backend: Backend,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        if channels % heads:
            raise UserError(f"a stage of {channels} channels cannot have {heads} heads")
        if backend not in get_args(Backend):
            raise UserError(f"attention={backend!r} must be one of {get_args(Backend)}")
        self.heads, self.window, self.arrangement = heads, window, arrangement
        self.backend, self.scale = backend, scale or (channels // heads) ** -0.5
        self.has_kernel = backend == "auto" and channels == heads * TOKEN_LANES
        table = nn.Parameter(torch.zeros((2 * window - 1) ** 2, heads)) if position_bias else None
        self.relative_position_bias_table = table
        self.register_buffer("relative_position_index", bias_rows(window), persistent=False)

    def bias_and_layout(self, x: Tensor) -> tuple[Tensor, Layout]:
        """The (heads, slots, slots) position bias, and the windows of the map `x`."""
        table, rows = self.relative_position_bias_table, self.relative_position_index
        if table is None:
            bias = x.new_zeros(self.heads, *rows.shape)
        else:
            bias = table.T.index_select(1, rows.flatten()).view(self.heads, *rows.shape)
        batch, height, width, _ = x.shape
        return bias, window_layout(
            (batch, height, width),
            self.window,
            self.arrangement,
            hide_pads=self.hide_pads,
            device=x.device,
        )

    def attend(self, x: Tensor, qkv: Tensor, pad: Tensor | None) -> Tensor:
        """The map `x`'s (tokens, 3 * channels) projections to (tokens, channels)."""
        return window_attention(qkv, pad, *self.bias_and_layout(x), self.scale, self.backend)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def normalise(norm: Any, x: Tensor, kernels: bool) -> Tensor:
    """LayerNorm or BatchNorm of a map, by our kernels if they are allowed and can."""
    if kernels and fuses(x, norm):
        from swin_mm.ops.cpu import fused_norm  # loads numba

        return fused_norm.normalise(norm, x)
    if kernels and dispatch.triton_normalises(x, norm):
        from swin_mm.ops.triton.layer_norm import LayerNorm

        return LayerNorm.apply(x, norm.weight, norm.bias, norm.eps)
    if isinstance(norm, _BatchNorm):
        return channels_last(batch_norm(norm, channels_first(x)))
    return norm(x)


def add_branch(
    x: Tensor, branch: Callable[[Tensor], Tensor], source: Tensor, drop: float
) -> Tensor:
    """`x + branch(source)`, dropping the branch for each image with probability `drop`."""
    if not drop:
        return x + branch(source)
    kept = drop_path_mask(x, drop)
    if x.is_cpu and not torch.compiler.is_compiling():  # dropped images are not computed
        images = kept.nonzero()[:, 0]
        if len(images) == len(x):
            return x.add(branch(source), alpha=1 / (1 - drop))
        result = branch(source.index_select(0, images))
        return x.index_add(0, images, result.to(x.dtype), alpha=1 / (1 - drop))
    return x.addcmul(branch(source), (kept / (1 - drop)).to(x.dtype).view(-1, 1, 1, 1))


@contextmanager
def _scratch_statistics(block: nn.Module) -> Iterator[None]:
    """A recomputed forward pass must not count its batch twice in BatchNorm's statistics."""
    norms = [module for module in block.modules() if isinstance(module, _BatchNorm)]
    real = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers()]
    for norm, name, buffer in real:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in real:
            setattr(norm, name, buffer)


class Backbone(BaseModule):
    """A stem and stages of blocks on (batch, height, width, channels) maps.

    `frozen_stages=n` freezes the stem and the first n stages, as in mmdet.
    """

    _is_init: bool

    def __init__(
        self,
        *,
        depths: Sequence[int],
        num_heads: Sequence[int],
        out_indices: Sequence[int],
        drop_path_rate: float,
        frozen_stages: int,
        with_cp: bool,
        pretrained: str | None,
        init_cfg: dict | None,
        norm_eval: bool = False,
    ) -> None:
        if pretrained and not isinstance(pretrained, str | os.PathLike):
            raise UserError(
                f"`pretrained` takes a path, a URL or a Hugging Face id, not {pretrained!r}. For "
                "Swin-T, pass 'hf://timm/swin_tiny_patch4_window7_224.ms_in1k'"
            )
        if pretrained and init_cfg:
            raise UserError("give a backbone `pretrained` or `init_cfg`, not both")
        super().__init__(dict(type="Pretrained", checkpoint=pretrained) if pretrained else init_cfg)
        stages = len(depths)
        if len(num_heads) < stages:
            raise UserError(f"depths={depths} has more stages than num_heads={num_heads}")
        if not out_indices or not set(out_indices) <= set(range(stages)):
            raise UserError(f"out_indices={out_indices} must name stages from 0 to {stages - 1}")
        if frozen_stages > stages:
            raise UserError(f"frozen_stages={frozen_stages}, but there are {stages} stages")
        if not 0 <= drop_path_rate < 1:
            raise UserError(f"drop_path_rate={drop_path_rate} must be at least 0 and below 1")
        self.out_indices, self.frozen_stages = tuple(out_indices), frozen_stages
        self.with_cp, self.norm_eval = with_cp, norm_eval

    def stem_and_stages(self) -> list[nn.Module]:
        raise NotImplementedError

    def run_block(self, block: nn.Module, x: Tensor) -> Tensor:
        if not (self.with_cp and torch.is_grad_enabled()):
            return block(x)
        if torch.compiler.is_compiling():
            return checkpoint(block, x, use_reentrant=False)
        contexts = nullcontext(), _scratch_statistics(block)
        return checkpoint(block, x, use_reentrant=False, context_fn=lambda: contexts)

    def _frozen(self) -> list[nn.Module]:
        norms = [getattr(self, f"norm{i}") for i in self.out_indices if i < self.frozen_stages]
        return self.stem_and_stages()[: max(self.frozen_stages + 1, 0)] + norms

    def freeze(self) -> None:
        """Called on construction: distributed training lists the parameters before `train`."""
        for module in self._frozen():
            module.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen():
            module.eval()
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def init_weights(self) -> None:
        """Load `init_cfg`'s checkpoint, in any known layout, or start as the papers do."""
        if self._is_init:
            return
        self.randomise()
        if self.init_cfg is not None:
            from swin_mm.weights import load_weights

            if not isinstance(self.init_cfg, dict) or not self.init_cfg.get("checkpoint"):
                raise UserError(
                    "a backbone's init_cfg must be None or dict(type='Pretrained', "
                    f"checkpoint=...), not {self.init_cfg}"
                )
            if self.init_cfg.get("type") == FROM_SWIN:
                raise UserError(
                    f"{FROM_SWIN} needs training images: use runner_type='swin_mm.Runner'"
                )
            load_weights(self, self.init_cfg["checkpoint"], prefix=self.init_cfg.get("prefix"))
        self._is_init = True

    def randomise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif (table := getattr(module, "relative_position_bias_table", None)) is not None:
                nn.init.trunc_normal_(table, std=0.02)
