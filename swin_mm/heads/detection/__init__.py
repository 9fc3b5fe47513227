"""R-CNNs and RetinaNet. mmdet's models load only when one of these is asked for."""

from swin_mm.registry import MODELS

MODELS.declare("swin_mm.heads.detection.detectors", "MaskRCNN", "CascadeRCNN")
MODELS.declare("swin_mm.heads.detection.fpn", "FPN")
MODELS.declare("swin_mm.heads.detection.rpn", "RPNHead")
MODELS.declare("swin_mm.heads.detection.roi_heads", "StandardRoIHead", "CascadeRoIHead")
MODELS.declare("swin_mm.heads.detection.extractor", "SingleRoIExtractor")
MODELS.declare("swin_mm.heads.detection.mask_head", "FCNMaskHead")
MODELS.declare("swin_mm.heads.detection.retinanet", "RetinaNet")
