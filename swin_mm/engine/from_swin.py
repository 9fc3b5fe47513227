"""A start for Shuffle from a trained Swin of the same size, fitted on a few images.

Shuffle has BatchNorm where Swin has LayerNorm, so its residual stream is fitted to Swin's as
normalised token by token. Layer after layer starts from Swin's weights, and ridge regression
corrects it for what the layers before it got wrong.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dataset import pseudo_collate
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from swin_mm.backbones.base import channels_first, channels_last, normalise
from swin_mm.backbones.shuffle import ShuffleTransformer
from swin_mm.backbones.swin import SwinTransformer
from swin_mm.engine.base_runner import BaseRunner
from swin_mm.engine.batches import seed_all
from swin_mm.engine.heap import keeping_freed_memory
from swin_mm.ops.tokens import patches, project
from swin_mm.weights import load_weights

_SHARED = "in_channels", "embed_dims", "depths", "num_heads", "window_size", "mlp_ratio"
_CROPS, _SIDE = 192, 224  # the last stage has just 49 tokens in each
_CHUNK = 8  # images at a time
_TOKENS = 30_000  # the most that a regression takes
_RIDGE = 0.02  # the pull towards Swin's weights, as a share of the inputs' variance
_STEM_STEPS = 600


def start_from_swin(runner: BaseRunner) -> None:
    """Carry out the backbone's `init_cfg`, on crops of the run's training images."""
    settings, network = runner.cfg.model.backbone, runner.network
    shared = {key: settings[key] for key in _SHARED if key in settings}
    swin = SwinTransformer(**shared).to(runner.device)
    load_weights(swin, source := settings.init_cfg.checkpoint)
    runner.say(f"Deriving Shuffle's starting weights from {source}, on the training images")
    dataset, crops = runner.train_dataloader.dataset, list[Tensor]()
    seed_all(runner.seed)
    order = torch.randperm(len(dataset)).tolist()
    while len(crops) < _CROPS:
        item = dataset[order[len(crops) % len(order)]]
        image = network.data_preprocessor(pseudo_collate([item]), True)["inputs"]
        if not crops:
            side = int(np.clip(max(image.shape[2:]) // 32 * 32, 32, _SIDE))
        image = F.pad(image, (0, side, 0, side))[
            ..., : max(image.shape[2], side), : max(image.shape[3], side)
        ]
        y, x = (int(torch.randint(length - side + 1, ())) for length in image.shape[2:])
        crops.append(image[..., y : y + side, x : x + side].clone())
    with keeping_freed_memory(runner.device):
        fit_to_swin(network.backbone, swin.requires_grad_(False), torch.cat(crops))
    network.train()


@torch.no_grad()
def fit_to_swin(shuffle: ShuffleTransformer, swin: SwinTransformer, images: Tensor) -> None:
    """Set all of `shuffle`'s weights in closed form, but for its stem's, on (N, C, H, W) images."""
    shuffle.eval(), swin.eval()
    stem, *stages = shuffle.stem_and_stages()
    theirs = _each(lambda x: swin.patch_embed(x, True), images)
    _fit_stem(stem, images, _evened(theirs))
    ours = _each(lambda x: stem(x, True), images)
    for i, (stage, model) in enumerate(zip(stages, swin.stages, strict=True)):
        if i:
            ours, theirs = _fit_merging(
                stage.patch_partition, swin.stages[i - 1].downsample, ours, theirs
            )
        for block, original in zip(chain(*stage.layers), model.blocks, strict=True):
            ours, theirs = _fit_attention(block, original, ours, theirs)
            if block.local is not None:
                ours = _fit_neighbours(block, ours, _evened(theirs))
            ours, theirs = _fit_mlp(block, original, ours, theirs)
        if i in shuffle.out_indices:
            _match(getattr(shuffle, f"norm{i}"), ours, F.layer_norm(theirs, theirs.shape[-1:]))


def _each(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([function(part) for part in x.split(_CHUNK)])


def _evened(x: Tensor) -> Tensor:
    """Every token at the median one's deviation. A few huge tokens would decide any fit."""
    return F.layer_norm(x, x.shape[-1:]).mul_(x[:, ::2, ::2].std(dim=-1).median())


def _match(norm: Any, x: Tensor, like: Tensor | None = None) -> Tensor:
    """Make a BatchNorm give `x` each channel's mean and deviation in `like`, and apply it."""
    variance, mean = torch.var_mean(x, dim=(0, 1, 2))
    norm.running_var.copy_(variance), norm.running_mean.copy_(mean)
    if like is not None:
        deviation, mean = torch.std_mean(like, dim=(0, 1, 2))
        norm.weight.copy_(deviation), norm.bias.copy_(mean)
    return normalise(norm, x, True)


def _sample(*maps: Tensor) -> list[Tensor]:
    """The same random tokens of each (N, H, W, C) map."""
    chosen = torch.randperm(maps[0][..., 0].numel())[:_TOKENS]
    return [x.flatten(0, 2)[chosen] for x in maps]


def _regress(layer: Any, start: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Fit a pointwise layer from (tokens, C) `x` to `y`, near `start`. Returns the intercept."""
    start, centre = start.flatten(1), x.mean(dim=0)
    x = x - centre
    gram = x.T @ x
    # With few tokens for each input, most of a correction would be noise.
    gram.diagonal().add_(gram.diagonal().mean() * (_RIDGE + 6 * x.shape[1] / len(x)) + 1e-6)
    change = torch.cholesky_solve(x.T @ (y - x @ start.T), torch.linalg.cholesky(gram))
    layer.weight.copy_((weight := start + change.T).view_as(layer.weight))
    intercept = y.mean(dim=0) - weight @ centre
    if layer.bias is not None:
        layer.bias.copy_(intercept)
    return intercept


def _shift(norm: Any, weight: Tensor, wanted: Tensor) -> None:
    """Give a layer without a bias the `wanted` one, through the shift of the norm before it."""
    gram = weight.T @ weight
    gram.diagonal().add_(1e-2 * gram.diagonal().mean() + 1e-9)
    norm.bias.add_(torch.linalg.solve(gram, weight.T @ wanted))


def _fit_attention(
    block: Any, original: Any, ours: Tensor, theirs: Tensor
) -> tuple[Tensor, Tensor]:
    own, model, channels = block.attn, original.attn["w_msa"], ours.shape[-1]
    normed = original.norm1(theirs)
    x, y = _sample(_match(block.norm1, ours, normed), normed)
    intercept = _regress(own.to_qkv, model.qkv.weight, x, model.qkv(y))
    # Softmax cancels the keys' bias, and the projection takes over the values'.
    _shift(block.norm1, own.to_qkv.weight[:channels].flatten(1), intercept[:channels])
    if own.relative_position_bias_table is not None:
        own.relative_position_bias_table.copy_(model.relative_position_bias_table)

    def attend(x: Tensor) -> Tensor:
        x = normalise(block.norm1, x, True)
        return own.attend(x, project(own.to_qkv, x.flatten(0, 2)), None).view_as(x)

    mixed, theirs = _each(attend, ours), _each(lambda x: x + model(x, original.norm1), theirs)
    start = model.proj.weight * (own.arrangement == "regular")
    _regress(own.proj, start, *_sample(mixed, _evened(theirs) - ours))
    return ours + project(own.proj, mixed.flatten(0, 2)).view_as(ours), theirs


def _fit_neighbours(block: Any, ours: Tensor, target: Tensor) -> Tensor:
    """Each channel's 7×7 filter makes up what it can of the difference."""
    source = ours if block.norm2 is None else _match(block.norm2, ours)
    side, (count, height, width, _) = block.local.kernel_size[0], ours.shape
    # (N, H, W, C, side, side), of which a few thousand positions become (C, positions, taps)
    taps = F.pad(source, (0, 0, *[side // 2] * 4)).unfold(1, side, 1).unfold(2, side, 1)
    where = tuple(torch.randint(n, (3000,)) for n in (count, height, width))
    x = F.pad(taps[where].flatten(2), (0, 1), value=1).transpose(0, 1)
    gram = x.mT @ x + _RIDGE * x.shape[1] * torch.eye(x.shape[2], device=x.device)
    solution = torch.linalg.solve(gram, x.mT @ (target - ours)[where].T[..., None])[..., 0]
    block.local.weight.copy_(solution[:, :-1].reshape(block.local.weight.shape))
    block.local.bias.copy_(solution[:, -1])
    return _each(block.connect, ours)


def _fit_mlp(block: Any, original: Any, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    mlp, ((expand,), reduce) = block.mlp, original.ffn.layers
    normed = original.norm2(theirs)
    source, theirs = _match(block.norm3, ours, normed), _each(lambda x: x + original.mlp(x), theirs)
    x, y, missing = _sample(source, normed, _evened(theirs) - ours)
    _regress(mlp.fc1, expand.weight, x, expand(y))
    mlp.fc1.bias.add_(0.3)  # where GELU still passes something
    _regress(mlp.fc2, reduce.weight, F.relu6(project(mlp.fc1, x)), missing)
    return ours + _each(mlp, source), theirs


def _fit_merging(
    merging: Any, original: Any, ours: Tensor, theirs: Tensor
) -> tuple[Tensor, Tensor]:
    def gathered(x: Tensor) -> Tensor:  # in the order of both layers' weights
        return patches(x).permute(0, 1, 2, 5, 3, 4).flatten(3)

    normed = F.layer_norm(before := gathered(theirs), before.shape[-1:])
    source = _match(merging.norm, ours, normed.unflatten(3, (-1, 4))[..., 0])
    theirs, start = _each(lambda x: original(x, True), theirs), original.reduction.weight
    x, y = _sample(gathered(source), _evened(theirs))
    intercept = _regress(merging.reduction, start * original.norm.weight, x, y)
    _shift(merging.norm, merging.reduction.weight.sum(dim=(2, 3)), intercept)
    return _each(lambda x: merging(x, True), ours), theirs


def _fit_stem(stem: Any, images: Tensor, target: Tensor) -> None:
    """Start as a linear embedding, and learn Swin's norm of it by gradient descent."""
    (first, first_norm), (second, second_norm) = stem.conv1, stem.conv2
    few, wanted = (x[:: len(x) // 16 + 1] for x in (images, target))
    # The first layer takes the principal components of 2×2 pixels: once whole, then rectified.
    variances, axes = torch.linalg.eigh(F.unfold(few, 2, stride=2).mT.flatten(0, 1).T.cov())
    filters = (axes / (variances.abs() + 1e-5 * variances[-1] + 1e-9).sqrt()).T.flip(0)
    turns, order = np.divmod(range(first.out_channels), len(filters))
    filters = filters[order] * filters.new_tensor(np.where(turns % 3 == 2, -0.02, 0.02))[:, None]
    first.weight.zero_()[..., 1:, 1:] = filters.unflatten(1, (-1, 2, 2))
    first_norm.weight[turns == 0], first_norm.bias[turns == 0] = 0.5, 3  # within ReLU6's range
    x = channels_first(F.relu6(_match(first_norm, channels_last(first(few)))))
    columns = F.unfold(x, 3, padding=1, stride=2).mT.flatten(0, 1)
    _regress(second, 0 * second.weight, columns, wanted.flatten(0, 2))
    second.weight.mul_(0.05 / second.weight.std().clamp(min=1e-9))
    second_norm.weight.fill_(1.5), second_norm.bias.fill_(3)
    x = F.relu6(_match(second_norm, channels_last(second(x))))
    _regress(stem.conv3, 0 * stem.conv3.weight, *_sample(x, wanted))

    others = [parameter for parameter in stem.parameters() if parameter is not first.weight]
    groups: Any = [dict(params=[first.weight], lr=3e-4), dict(params=others)]
    optimizer = torch.optim.Adam(groups, 3e-3, (0.9, 0.95))
    schedule = LambdaLR(optimizer, lambda step: min((step + 1) / 5, 1 - step / _STEM_STEPS))
    for _ in range(_STEM_STEPS * first.weight.requires_grad):
        chosen = torch.randint(len(images), (16,))
        top, left = (int(torch.randint(side - 7, ())) for side in target.shape[1:3])
        with torch.enable_grad():  # on 8×8 tokens, less those that padding reaches
            found = stem(images[chosen, :, 4 * top : 4 * top + 32, 4 * left : 4 * left + 32], True)
            wanted = target[chosen, top + 1 : top + 8, left + 1 : left + 8]
            F.mse_loss(found[:, 1:, 1:], wanted).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
