_base_ = ["./cascade-mask-rcnn_swin-s_fpn_3x_coco.py", "../_base_/backbones/swin-b.py"]

model = dict(
    backbone=_base_.pop("backbone"),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
