_base_ = [
    "../_base_/imports.py",
    "../_base_/backbones/swin-t.py",
    "mmdet::_base_/models/retinanet_r50_fpn.py",
    "mmdet::_base_/datasets/coco_detection.py",
    "../_base_/schedules/coco_1x.py",
]

model = dict(
    type="swin_mm.RetinaNet",
    backbone=dict(_base_.pop("backbone"), out_indices=(1, 2, 3)),
    neck=dict(type="swin_mm.FPN", in_channels=[192, 384, 768], start_level=0),
)
train_dataloader = dict(num_workers=None)  # as many as the machine allows
val_evaluator = dict(type="swin_mm.CocoMetric")
test_evaluator = dict(type="swin_mm.CocoMetric")
