"""UPerNet's heads and segmentor. mmseg's models load only when one of them is asked for."""

from swin_mm.registry import MODELS

MODELS.declare("swin_mm.heads.segmentation.heads", "UPerHead", "FCNHead")
MODELS.declare("swin_mm.heads.segmentation.segmentor", "EncoderDecoder")
