_base_ = [
    "../_base_/imports.py",
    "../_base_/backbones/swin-t.py",
    "mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py",
]

model = dict(
    type="swin_mm.Mask2Former",
    backbone=dict(_base_.pop("backbone"), drop_path_rate=0.3),
    panoptic_head=dict(in_channels=[96, 192, 384, 768]),
)
train_dataloader = dict(num_workers=None)  # as many as the machine allows
optim_wrapper = dict(constructor="swin_mm.NoDecayConstructor")
effective_batch_size = 16
val_evaluator = dict(type="swin_mm.CocoMetric")
test_evaluator = dict(type="swin_mm.CocoMetric")
