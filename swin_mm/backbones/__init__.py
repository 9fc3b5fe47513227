"""The Swin and Shuffle Transformer backbones."""

from swin_mm.registry import MODELS

MODELS.declare("swin_mm.backbones.swin", "SwinTransformer")
MODELS.declare("swin_mm.backbones.shuffle", "ShuffleTransformer")
