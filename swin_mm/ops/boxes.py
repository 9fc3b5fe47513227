"""Box arithmetic that traces at any size. Boxes are (x1, y1, x2, y2), in float32 at least."""

from collections.abc import Callable, Sequence
from math import log

import torch
import torchvision
from torch import Tensor

from swin_mm.ops import dispatch
from swin_mm.ops.precision import constant

_MAX_GROWTH = log(1000 / 16)  # of a side's logarithm in one step


def apply_deltas(
    boxes: Tensor, deltas: Tensor, means: Sequence[float], stds: Sequence[float]
) -> Tensor:
    """Move and resize (..., 4) boxes by R-CNN's (..., 4) normalised offsets."""
    spread = constant([stds, means], deltas)
    deltas = deltas * spread[0] + spread[1]
    (near, far), (shift, growth) = boxes.split(2, dim=-1), deltas.split(2, dim=-1)
    sides = far - near
    centres = (near + far) * 0.5 + sides * shift
    half = sides * growth.clamp(-_MAX_GROWTH, _MAX_GROWTH).exp() * 0.5
    return torch.cat([centres - half, centres + half], dim=-1)


def clip(boxes: Tensor, image_size: Tensor) -> Tensor:
    """Cut boxes (..., N, 4) at the border of their image, of size (..., 2): h, w."""
    limits = torch.cat([image_size.flip(-1)] * 2, dim=-1).unsqueeze(-2)
    return torch.minimum(boxes.clamp(min=0), limits.to(boxes.dtype))


def survivors(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """The indices that NMS keeps, best first; at most `limit`, if positive."""
    if not (dispatch.plain_cpu(boxes) or dispatch.uses_triton(boxes)):
        keep = torchvision.ops.nms(boxes, scores, iou_threshold)
        return keep[:limit] if limit > 0 else keep
    order = scores.argsort(descending=True, stable=True)
    most = min(limit, len(order)) if limit > 0 else len(order)
    if dispatch.uses_triton(boxes):
        from swin_mm.ops.triton import nms

        return order[nms.first_survivors(boxes.detach()[order], float(iou_threshold), most)]
    from swin_mm.ops.cpu.nms_kernel import first_survivors  # loads numba

    return order[first_survivors(boxes.detach()[order].numpy(), float(iou_threshold), most)]


def best_overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """Each box's largest IoU with any of `others`, in memory linear in the boxes."""
    x1, y1, x2, y2 = boxes.T.contiguous()
    area, best = (x2 - x1) * (y2 - y1), torch.zeros_like(x1)
    # One box at a time stays in a CPU's cache; a GPU wants fewer, larger calls.
    for group in others.split(1 if boxes.is_cpu else 32):
        left, top, right, bottom = group.T[..., None]  # each (group, 1)
        shared = x2.minimum(right).sub_(x1.maximum(left)).clamp_(min=0)
        shared *= y2.minimum(bottom).sub_(y1.maximum(top)).clamp_(min=0)
        union = ((right - left) * (bottom - top) + area).sub_(shared).clamp_(min=1e-6)
        torch.maximum(best, shared.div_(union).amax(dim=0), out=best)
    return best


def soft_nms(
    boxes: Tensor, scores: Tensor, decay: Callable[[Tensor], Tensor], min_score: float
) -> tuple[Tensor, Tensor]:
    """Soft-NMS (Bodla et al., 2017): indices and scores, best first. `decay` takes IoUs."""
    left, kept, final = torch.arange(len(boxes), device=boxes.device), [], []
    while len(left):
        best = int(scores.argmax())
        kept.append(left[best])
        final.append(scores[best])
        scores = scores * decay(best_overlaps(boxes[left], boxes[left[best, None]]))
        stays = (scores >= min_score).index_fill_(0, left.new_tensor(best), False)
        left, scores = left[stays], scores[stays]
    return (torch.stack(kept), torch.stack(final)) if kept else (left, scores)
