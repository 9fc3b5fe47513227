_base_ = [
    "../imports.py",
    "../backbones/swin-t.py",
    "mmdet::_base_/models/cascade-mask-rcnn_r50_fpn.py",
]

model = dict(
    type="swin_mm.CascadeRCNN",
    backbone=_base_.pop("backbone"),
    neck=dict(type="swin_mm.FPN", in_channels=[96, 192, 384, 768]),
    rpn_head=dict(type="swin_mm.RPNHead"),
    roi_head=dict(
        type="swin_mm.CascadeRoIHead",
        bbox_roi_extractor=dict(type="swin_mm.SingleRoIExtractor"),
        mask_roi_extractor=dict(type="swin_mm.SingleRoIExtractor"),
        mask_head=dict(type="swin_mm.FCNMaskHead"),
        # The Swin paper's box head: four convolutions, one box per class, GIoU loss.
        bbox_head=[
            dict(
                type="ConvFCBBoxHead",
                num_shared_convs=4,
                num_shared_fcs=1,
                in_channels=256,
                conv_out_channels=256,
                fc_out_channels=1024,
                roi_feat_size=7,
                num_classes=80,
                norm_cfg=dict(type="SyncBN", requires_grad=True),
                bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[xy, xy, wh, wh]),
                reg_class_agnostic=False,
                reg_decoded_bbox=True,
                loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=False, loss_weight=1.0),
                loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
            )
            for xy, wh in [(0.1, 0.2), (0.05, 0.1), (0.033, 0.067)]
        ],
    ),
)
