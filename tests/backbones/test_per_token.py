"""Both backbones against the papers' definitions, computed one token at a time."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from swin_mm import ShuffleTransformer, SwinTransformer

WINDOW, HEADS = 3, (2, 4)
TINY = dict(
    embed_dims=4,
    depths=(2, 2),
    num_heads=HEADS,
    window_size=WINDOW,
    out_indices=(0, 1),
    drop_path_rate=0,
)


def attend(qkv, places, table, heads):
    """`qkv` maps (y, x) to a vector; `places` maps it to (window, slot row, slot column)."""
    out = {}
    for token, (window, row, column) in places.items():
        query = qkv[token].view(3, heads, -1)[0]
        scores, values = [], []
        for other, (other_window, other_row, other_column) in places.items():
            if other_window == window:
                _, key, value = qkv[other].view(3, heads, -1)
                score = (query * key).sum(-1) / query.shape[-1] ** 0.5
                if table is not None:
                    grid = table.view(2 * WINDOW - 1, 2 * WINDOW - 1, heads)
                    score = (
                        score
                        + grid[row - other_row + WINDOW - 1, column - other_column + WINDOW - 1]
                    )
                scores.append(score)
                values.append(value)
        out[token] = (
            (torch.stack(scores).softmax(0)[..., None] * torch.stack(values)).sum(0).flatten()
        )
    return out


def as_map(tokens, height, width):
    return torch.stack([tokens[at] for at in product(range(height), range(width))]).view(
        height, width, -1
    )


def naive_swin(model, image, shift):
    image = F.pad(image, (0, -image.shape[3] % 4, 0, -image.shape[2] % 4))
    x = model.patch_embed.norm(model.patch_embed.projection(image)[0].permute(1, 2, 0))
    for i, stage in enumerate(model.stages):
        height, width, _ = x.shape
        for j, block in enumerate(stage.blocks):
            msa = block.attn.w_msa
            padded = F.pad(block.norm1(x), (0, 0, 0, -width % WINDOW, 0, -height % WINDOW))
            grid = list(product(range(padded.shape[0]), range(padded.shape[1])))
            # Shifting moves the grid lines; windows at the borders are just smaller.
            s = WINDOW // 2 if shift and j % 2 else 0
            places = {(r, c): (((r - s) // WINDOW, (c - s) // WINDOW), r, c) for r, c in grid}
            out = attend(
                {at: msa.qkv(padded[at]) for at in grid},
                places,
                msa.relative_position_bias_table,
                HEADS[i],
            )
            x = x + msa.proj(as_map(out, height, width))
            x = x + block.ffn.layers[1](F.gelu(block.ffn.layers[0][0](block.norm2(x))))
        yield getattr(model, f"norm{i}")(x).permute(2, 0, 1)[None]
        if stage.downsample:
            x = F.pad(x, (0, 0, 0, width % 2, 0, height % 2))
            corners = [x[dy::2, dx::2] for dy, dx in product(range(2), range(2))]
            x = stage.downsample.reduction(
                stage.downsample.norm(torch.stack(corners, -1).flatten(2))
            )


def naive_shuffle(model, x, shuffle):
    for convolution, norm in (model.to_token.conv1, model.to_token.conv2):
        x = norm(convolution(x)).clamp(0, 6)
    x = model.to_token.conv3(x)
    for i, stage in enumerate((model.stage1, model.stage2)):
        if i:
            x = stage.patch_partition.norm(x)
            x = stage.patch_partition.reduction(F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2)))
        height, width = x.shape[2:]
        rows, columns = -(-height // WINDOW), -(-width // WINDOW)
        grid = list(product(range(height), range(width)))  # pads take no part
        for j, block in enumerate(stage.layers[0]):
            places = {(r, c): ((r // WINDOW, c // WINDOW), r, c) for r, c in grid}
            if shuffle and j % 2:
                places = {
                    (r, c): ((r % rows, c % columns), r // rows, c // columns) for r, c in grid
                }
            qkv = block.attn.to_qkv(block.norm1(x))[0].permute(1, 2, 0).contiguous()
            out = attend(
                {at: qkv[at] for at in grid},
                places,
                block.attn.relative_position_bias_table,
                HEADS[i],
            )
            x = x + block.attn.proj(as_map(out, height, width).permute(2, 0, 1)[None])
            if block.local:
                x = x + block.local(block.norm2(x) if block.norm2 else x)
            x = x + block.mlp.fc2(block.mlp.fc1(block.norm3(x)).clamp(0, 6))
        yield getattr(model, f"norm{i}")(x)


@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        (SwinTransformer, {}),
        (SwinTransformer, dict(shift=False)),
        (SwinTransformer, dict(position_bias=False)),
        (ShuffleTransformer, {}),
        (ShuffleTransformer, dict(shuffle=False)),
        (ShuffleTransformer, dict(position_bias=False)),
        (ShuffleTransformer, dict(neighbour_window=False)),
        (ShuffleTransformer, dict(neighbour_norm=False)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_outputs_and_gradients(scramble, close, backbone, options):
    torch.manual_seed(0)
    model = scramble(backbone(**TINY | options)).double()
    image = torch.randn(1, 3, 26, 19, dtype=torch.float64)
    if backbone is SwinTransformer:
        expected = list(naive_swin(model, image, options.get("shift", True)))
    else:
        expected = list(naive_shuffle(model, image, options.get("shuffle", True)))
    got, probes = model(image), [torch.randn_like(level) for level in expected]
    gradients = [torch.autograd.grad(maps, model.parameters(), probes) for maps in (got, expected)]
    for ours, naive in zip([*got, *gradients[0]], [*expected, *gradients[1]], strict=True):
        close(ours, naive)

    switched_off = {
        "position_bias": "bias_table",
        "neighbour_window": ".local.",
        "neighbour_norm": ".norm2.",
    }
    for option in options.keys() & switched_off:
        assert not any(switched_off[option] in name for name in model.state_dict())
