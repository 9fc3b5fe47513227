_base_ = ["../imports.py", "../backbones/swin-t.py", "mmdet::_base_/models/mask-rcnn_r50_fpn.py"]

model = dict(
    type="swin_mm.MaskRCNN",
    backbone=_base_.pop("backbone"),
    neck=dict(type="swin_mm.FPN", in_channels=[96, 192, 384, 768]),
    rpn_head=dict(type="swin_mm.RPNHead"),
    roi_head=dict(
        type="swin_mm.StandardRoIHead",
        bbox_roi_extractor=dict(type="swin_mm.SingleRoIExtractor"),
        mask_roi_extractor=dict(type="swin_mm.SingleRoIExtractor"),
        mask_head=dict(type="swin_mm.FCNMaskHead"),
    ),
)
