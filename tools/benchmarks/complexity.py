"""Parameters and multiply-adds as the papers count them, but with attention's products too."""

from typing import Any

import torch
from mmengine.registry import MODELS
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.models import model_config

# Millions of parameters and billions of multiply-adds, from the Swin authors' model zoos and the
# Shuffle Transformer paper. The sizes are theirs.
_COCO, _ADE20K = (800, 1280), (512, 2048)
PUBLISHED = {
    "mask-rcnn_swin-t": (_COCO, 48, 267),
    "mask-rcnn_swin-s": (_COCO, 69, 359),
    "cascade-mask-rcnn_swin-t": (_COCO, 86, 745),
    "cascade-mask-rcnn_swin-s": (_COCO, 107, 838),
    "cascade-mask-rcnn_swin-b": (_COCO, 145, 982),
    "cascade-mask-rcnn_shuffle-t": (_COCO, 86, 746),
    "cascade-mask-rcnn_shuffle-s": (_COCO, 107, 844),
    "cascade-mask-rcnn_shuffle-b": (_COCO, 145, 989),
    "upernet_swin-t": (_ADE20K, 60, 945),
    "upernet_swin-s": (_ADE20K, 81, 1038),
    "upernet_swin-b": (_ADE20K, 121, 1188),
}


def _shapes_only(model: str, *, stock: bool) -> Any:
    config = model_config(model, stock=stock)
    return MODELS.build(config.model).to("meta").eval()


def _each(heads: Any) -> list:
    return list(heads) if isinstance(heads, torch.nn.ModuleList) else [heads]


@torch.no_grad()
def count(model: str, size: tuple[int, int]) -> tuple[int, int]:
    """Our model's parameters, and the multiply-adds of its architecture before our savings.

    A detector's heads get 1,000 proposals and 100 masks.
    """
    ours = _shapes_only(model, stock=False)
    stock = _shapes_only(model, stock=True)
    with FlopCounterMode(display=False) as counter:
        levels = stock.extract_feat(torch.empty(1, 3, *size, device="meta"))
        if hasattr(stock, "decode_head"):
            stock.decode_head(levels)
        else:
            stock.rpn_head(levels)
            for head in _each(stock.roi_head.bbox_head):
                head(torch.empty(1000, 256, 7, 7, device="meta"))
            for head in _each(stock.roi_head.mask_head):
                head(torch.empty(100, 256, 14, 14, device="meta"))
    return sum(weight.numel() for weight in ours.parameters()), counter.get_total_flops() // 2


@torch.no_grad()
def backbone_flops(model_size: str, size: tuple[int, int]) -> int:
    """The operations that our Swin really performs, which leave out products on padding."""
    config = model_config(f"upernet_swin-{model_size}", stock=False, attention="torch")
    backbone = MODELS.build(config.model.backbone).to("meta").eval()
    with FlopCounterMode(display=False) as counter:
        backbone(torch.empty(1, 3, *size, device="meta"))
    return counter.get_total_flops()
