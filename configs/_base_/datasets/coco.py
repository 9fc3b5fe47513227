_base_ = "mmdet::_base_/datasets/coco_instance.py"

_resize = dict(
    type="RandomChoiceResize",
    scales=[(side, 1333) for side in range(480, 801, 32)],
    keep_ratio=True,
)
_zoom_in = [
    dict(
        type="RandomChoiceResize",
        scales=[(side, 1333) for side in (400, 500, 600)],
        keep_ratio=True,
    ),
    dict(
        type="RandomCrop",
        crop_type="absolute_range",
        crop_size=(384, 600),
        allow_negative_crop=True,
    ),
    _resize,
]
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomChoice", transforms=[[_resize], _zoom_in]),
    dict(type="PackDetInputs"),
]
del _resize, _zoom_in

# As many workers as the machine allows.
train_dataloader = dict(num_workers=None, dataset=dict(pipeline=train_pipeline))
val_evaluator = dict(type="swin_mm.CocoMetric")
test_evaluator = dict(type="swin_mm.CocoMetric")
best_metric = "coco/segm_mAP"
