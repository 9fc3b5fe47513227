"""The Lovász-softmax loss (Berman et al., 2018), a smooth stand-in for 1 - mIoU."""

from typing import Any

import torch
from mmseg.models.losses import CrossEntropyLoss
from torch import Tensor

from swin_mm.ops.resample import resize_matrix
from swin_mm.registry import MODELS

_STRIDE = 2  # sorting is the cost, and a pixel tells little that its neighbour does not


@MODELS.register_module()
class CrossEntropyLovaszLoss(CrossEntropyLoss):
    """mmseg's cross-entropy plus `lovasz_softmax`."""

    def forward(
        self, logits: Tensor, labels: Tensor, *args: Any, ignore_index: int = 255, **kwargs: Any
    ) -> Tensor:
        entropy = super().forward(logits, labels, *args, ignore_index=ignore_index, **kwargs)
        return entropy + self.loss_weight * lovasz_softmax(logits, labels, ignore_index)


def lovasz_softmax(
    logits: Tensor, labels: Tensor, ignore_index: int, align_corners: bool = False
) -> Tensor:
    """The mean over a batch's classes, on every second row and column of (N, H, W) labels.

    The (N, classes, h, w) logits are resized to the labels.
    """
    rows, columns = (
        resize_matrix(*sides, align_corners, logits.dtype, logits.device)[::_STRIDE]
        for sides in zip(logits.shape[2:], labels.shape[1:], strict=True)
    )
    with torch.autocast(logits.device.type, enabled=False):
        shares = (rows @ logits @ columns.T).softmax(dim=1)
    labels = labels[:, ::_STRIDE, ::_STRIDE].flatten()
    counted = labels != ignore_index
    classes = labels[counted].unique()
    is_own = labels == classes[:, None]  # (present classes, pixels)
    shares = shares.index_select(1, classes).transpose(0, 1).flatten(1)
    errors, order = (torch.where(is_own, 1 - shares, shares) * counted).sort(descending=True)
    # 1 - IoU, were just the pixels up to each one wrong
    wrong = torch.arange(1, len(labels) + 1, device=labels.device).to(errors)
    union = is_own.sum(dim=1, keepdim=True) + (~is_own).gather(1, order).cumsum(dim=1)
    rises = (wrong / union).diff(prepend=errors.new_zeros(len(classes), 1))
    return (errors * rises).sum() / max(len(classes), 1)
