"""Mask2Former (Cheng et al., 2022), computed on the parameters of mmdet's head."""

from swin_mm.registry import MODELS

MODELS.declare("swin_mm.heads.mask2former.detector", "Mask2Former")
MODELS.declare("swin_mm.heads.mask2former.semantic", "Mask2FormerHead")
