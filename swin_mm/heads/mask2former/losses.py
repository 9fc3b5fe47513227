"""mmdet's losses, with the same random points. Only matched queries' masks get a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from swin_mm.heads.mask2former.decoders import decode_queries, mask_logits
from swin_mm.ops.precision import constant


def losses(
    head: Any, features: Sequence[Tensor], truths: Sequence[InstanceData]
) -> dict[str, Tensor]:
    """`truths` hold each image's labels and (objects, H, W) masks."""
    pixels, outputs = decode_queries(head, features)
    size, tokens = pixels.shape[2:], pixels.permute(0, 2, 3, 1).flatten(1, 2).float()
    targets, found = [truth.masks.float() for truth in truths], {}
    with torch.autocast(pixels.device.type, enabled=False):
        matches, points, wanted, filters = [], [], [], []
        for layer, (scores, kernels) in enumerate(outputs):
            labels, logits, masks = (
                scores.new_full(scores.shape[:2], head.num_classes).long(),
                [],
                [],
            )
            for n, truth in enumerate(truths):
                every = mask_logits(kernels[n].detach(), tokens[n].detach()).unflatten(1, size)
                queries, objects = _match(head, scores[n].detach(), every, truth.labels, targets[n])
                labels[n, queries] = truth.labels[objects]
                logits.append(every[queries])
                masks.append(targets[n][objects])
                filters.append(kernels[n, queries])
            matches.append(sum(max(len(own), 1) for own in logits))
            points.append(_uncertain_points(head, torch.cat(logits)))
            wanted.append(_at(torch.cat(masks)[:, None], points[-1])[:, 0])
            weight = constant(head.class_weight, scores)[labels].sum()
            found[layer, "cls"] = head.loss_cls(
                scores.flatten(0, 1), labels.flatten(), avg_factor=weight
            )

        # One product an image makes all layers' masks, so the pixels get one gradient.
        by_image = [filters[n :: len(truths)] for n in range(len(truths))]
        parts = [
            mask_logits(torch.cat(own), image).unflatten(1, size).split(list(map(len, own)))
            for own, image in zip(by_image, tokens, strict=True)
        ]
        for layer, own in enumerate(zip(*parts, strict=True)):
            made, count = _at(torch.cat(own)[:, None], points[layer])[:, 0], matches[layer]
            found[layer, "dice"] = head.loss_dice(made, wanted[layer], avg_factor=count)
            flat = made.flatten(), wanted[layer].flatten()
            found[layer, "mask"] = head.loss_mask(*flat, avg_factor=count * head.num_points)
    names = [*(f"d{layer}." for layer in range(len(outputs) - 1)), ""]
    return {f"{names[layer]}loss_{kind}": loss for (layer, kind), loss in found.items()}


def _at(maps: Tensor, points: Tensor) -> Tensor:
    """(N, C, points): bilinear samples of (N, C, H, W) at (N, points, 2) places from 0 to 1."""
    if not maps.numel():
        return maps.flatten(2)[..., :1].expand(-1, -1, points.shape[1])
    return F.grid_sample(maps, 2 * points[:, None] - 1, align_corners=False)[:, :, 0]


def _match(
    head: Any, scores: Tensor, logits: Tensor, labels: Tensor, masks: Tensor
) -> tuple[Tensor, Tensor]:
    """The queries, in order, and their objects, at the least total cost."""
    points = torch.rand(1, head.num_points, 2, device=scores.device)
    if not len(labels):
        return labels, labels
    found = InstanceData(scores=scores, masks=_at(logits[None], points)[0])
    truth = InstanceData(labels=labels, masks=_at(masks[None], points)[0])

    def cost(term: Any) -> Tensor:
        if type(term).__name__ != "CrossEntropyLossCost":
            return term(found, truth)
        x = found.masks  # the cross-entropy of x against t is softplus(x) - x t
        return (F.softplus(x).sum(1, keepdim=True) - x @ truth.masks.T) * (term.weight / x.shape[1])

    costs = torch.stack(list(map(cost, head.assigner.match_costs))).sum(dim=0)
    # The losses then show a divergence, with the names of its images.
    queries, objects = linear_sum_assignment(costs.nan_to_num(0, 0, 0).cpu())
    return constant(queries, labels), constant(objects, labels)


def _uncertain_points(head: Any, logits: Tensor) -> Tensor:
    """(masks, points, 2): mostly where a mask's logits are near zero, and some anywhere."""
    count, chosen = len(logits), int(head.importance_sample_ratio * head.num_points)
    tries = torch.rand(count, int(head.num_points * head.oversample_ratio), 2, device=logits.device)
    nearest = _at(logits[:, None], tries)[:, 0].abs().topk(chosen, largest=False, sorted=False)
    anywhere = torch.rand(count, head.num_points - chosen, 2, device=logits.device)
    return torch.cat(
        [tries.gather(1, nearest.indices[..., None].expand(-1, -1, 2)), anywhere], dim=1
    )
