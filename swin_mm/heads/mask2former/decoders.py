"""The pixel decoder and the transformer decoder, by operations that trace at any size."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.layers import MSDeformAttnPixelDecoder
from torch import Tensor, nn

from swin_mm.ops import dispatch
from swin_mm.ops.cpu.matmul import linear
from swin_mm.ops.deformable import deformable_attention
from swin_mm.ops.precision import upcast
from swin_mm.ops.resample import upsample
from swin_mm.ops.tokens import in_strips


def is_usual(head: Any) -> bool:
    """Whether the functions here cover a head: the paper's layers, without dropout."""
    rates = (getattr(part, name, 0) for part in head.modules() for name in ("p", "dropout"))
    feed_forwards = [part.ffn for part in head.modules() if hasattr(part, "ffn")]
    return (
        type(head.pixel_decoder) is MSDeformAttnPixelDecoder
        and not any(isinstance(rate, float) and rate for rate in rates)
        and all(len(f.layers) == 3 and type(f.layers[0][1]) is nn.ReLU for f in feed_forwards)
        and all(type(layer) is nn.Identity for layer in head.decoder_input_projs)
    )


def _apply(layer: Any, x: Tensor, relu: bool = False) -> Tensor:
    return linear(x, layer.weight.flatten(1), layer.bias, relu)


def _tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _sines(encoding: Any, x: Tensor) -> Tensor:
    """(H · W, C): the positions of a map's cells. Rows and columns are each computed once."""
    half = torch.arange(encoding.num_feats, device=x.device) // 2
    periods = encoding.temperature ** (2 * half / encoding.num_feats)
    lines = []
    for side in x.shape[2:]:
        places = torch.arange(side, device=x.device) + 1.0
        if encoding.normalize:
            places = (places + encoding.offset) / (places[-1:] + encoding.eps) * encoding.scale
        angles = places[:, None] / periods
        lines.append(torch.stack([angles[:, ::2].sin(), angles[:, 1::2].cos()], dim=2).flatten(1))
    return torch.cat(torch.broadcast_tensors(lines[0][:, None], lines[1]), dim=2).flatten(0, 1)


def _centres(x: Tensor) -> Tensor:
    """(H · W, 2): x and y of a map's cells, from 0 to 1."""
    rows, columns = ((torch.arange(n, device=x.device) + 0.5) / n for n in x.shape[2:])
    return torch.stack(torch.broadcast_tensors(columns, rows[:, None]), dim=2).flatten(0, 1)


def _feed_forward(block: Any, norm: nn.Module, x: Tensor) -> Tensor:
    (expand, *_), reduce, _ = block.layers

    def rows(x: Tensor) -> Tensor:
        return norm(x + _apply(reduce, _apply(expand, x, relu=True)))

    return in_strips(rows, x.flatten(0, 1), expand.out_features).view_as(x)


def decode_pixels(decoder: Any, features: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The mask features before their last 1×1 layer, and the maps from coarse to fine."""
    maps = [layer(x) for layer, x in zip(decoder.input_convs, features[::-1], strict=False)]
    sizes = [x.shape[2:] for x in maps]
    x, centres = torch.cat(list(map(_tokens, maps)), dim=1), torch.cat(list(map(_centres, maps)))
    levels = zip(maps, decoder.level_encoding.weight, strict=True)
    positions = torch.cat([_sines(decoder.postional_encoding, own) + mark for own, mark in levels])
    cells = torch.stack([2 * _centres(own)[:1] for own in maps])  # (levels, 1, 2): a cell's sides
    for layer in decoder.encoder.layers:
        own, queries = layer.self_attn, x + positions
        shape = own.num_heads, own.num_levels, own.num_points
        offsets = upcast(_apply(own.sampling_offsets, queries)).unflatten(2, (*shape, 2))
        places = torch.addcmul(centres[:, None, None, None], offsets, cells)
        weights = _apply(own.attention_weights, queries).unflatten(2, (own.num_heads, -1))
        weights = weights.softmax(dim=3).unflatten(3, shape[1:])
        values = _apply(own.value_proj, x).unflatten(2, (own.num_heads, -1))
        x = x + _apply(own.output_proj, deformable_attention(values, sizes, places, weights))
        x = _feed_forward(layer.ffn, layer.norms[1], layer.norms[0](x))
    parts = x.split([height * width for height, width in sizes], dim=1)
    maps = [
        part.unflatten(1, size).permute(0, 3, 1, 2) for part, size in zip(parts, sizes, strict=True)
    ]
    for i in reversed(range(len(decoder.lateral_convs))):
        lateral = decoder.lateral_convs[i](features[i])
        maps.append(decoder.output_convs[i](upsample(maps[-1], lateral.shape[2:], False, lateral)))
    return maps[-1], maps


def _attend(block: Any, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    own = block.attn
    parts = zip(
        (x, keys, values), own.in_proj_weight.chunk(3), own.in_proj_bias.chunk(3), strict=True
    )
    heads = (linear(*part).unflatten(2, (own.num_heads, -1)).transpose(1, 2) for part in parts)
    mixed = F.scaled_dot_product_attention(next(heads), next(heads), next(heads), mask)
    return _apply(own.out_proj, dispatch.like_input(mixed, x).transpose(1, 2).flatten(2))


def mask_logits(filters: Tensor, pixels: Tensor) -> Tensor:
    """(..., masks, tokens), from (..., masks, C + 1) filters with a bias and (..., tokens, C)."""
    return upcast(filters[..., :-1] @ pixels.mT) + filters[..., -1:]


def decode_queries(
    head: Any, features: Sequence[Tensor]
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """The (N, C, H / 4, W / 4) pixels and, for each layer, its class logits and mask filters.

    A mask is linear in the pixels. So their last layer is folded into the filters, and the masks
    that limit attention come from pixels that are shrunk once, not from full masks each time.
    """
    pixels, maps = decode_pixels(head.pixel_decoder, features)
    last, levels = head.pixel_decoder.mask_feature, []
    folded = torch.cat([last.weight.flatten(1), last.bias[:, None]], dim=1)
    for own, mark in zip(maps, head.level_embed.weight, strict=False):
        values, small = (
            _tokens(own) + mark,
            F.interpolate(pixels.detach(), own.shape[2:], mode="bilinear"),
        )
        levels.append(
            (values + _sines(head.decoder_positional_encoding, own), values, _tokens(small))
        )

    def read(x: Tensor) -> tuple[Tensor, Tensor]:
        x = head.transformer_decoder.post_norm(x)
        return upcast(head.cls_embed(x)), upcast(head.mask_embed(x) @ folded)

    x, positions = head.query_feat.weight.expand(pixels.shape[0], -1, -1), head.query_embed.weight
    outputs = [read(x)]
    for i, layer in enumerate(head.transformer_decoder.layers):
        keys, values, small = levels[i % len(levels)]
        inside = mask_logits(outputs[-1][1].detach(), small) >= 0
        inside = inside | ~inside.any(dim=2, keepdim=True)  # an empty mask may look anywhere
        x = x + _attend(layer.cross_attn, x + positions, keys, values, inside[:, None])
        x = layer.norms[0](x)
        x = layer.norms[1](x + _attend(layer.self_attn, x + positions, x + positions, x, None))
        outputs.append(read(x := _feed_forward(layer.ffn, layer.norms[2], x)))
    return pixels, outputs
