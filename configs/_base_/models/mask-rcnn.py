_base_ = ["../imports.py", "mmdet::_base_/models/mask-rcnn_r50_fpn.py"]

model = dict(
    type="swin_mm.MaskRCNN",
    backbone=dict(
        _delete_=True,
        type="swin_mm.SwinTransformer",
        embed_dims=96,
        depths=[2, 2, 6, 2],
        num_heads=[3, 6, 12, 24],
        window_size=7,
        drop_path_rate=0.2,
        init_cfg=dict(
            type="Pretrained", checkpoint="hf://timm/swin_tiny_patch4_window7_224.ms_in1k"
        ),
    ),
    neck=dict(type="swin_mm.FPN", in_channels=[96, 192, 384, 768]),
    rpn_head=dict(type="swin_mm.RPNHead"),
    roi_head=dict(
        type="swin_mm.StandardRoIHead",
        bbox_roi_extractor=dict(type="swin_mm.SingleRoIExtractor"),
        mask_roi_extractor=dict(type="swin_mm.SingleRoIExtractor"),
        mask_head=dict(type="swin_mm.FCNMaskHead"),
    ),
)
