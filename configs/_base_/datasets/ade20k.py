_base_ = "mmseg::_base_/datasets/ade20k.py"

train_dataloader = dict(batch_size=2, num_workers=None)  # as many as the machine allows

# The published protocol scales the 2048x512 test size. mmseg's scales the image's own size.
tta_pipeline = _base_.tta_pipeline
tta_pipeline[1].transforms[0] = [
    dict(type="Resize", scale=(int(2048 * ratio), int(512 * ratio)), keep_ratio=True)
    for ratio in _base_.img_ratios
]
val_evaluator = dict(type="swin_mm.IoUMetric")
test_evaluator = dict(type="swin_mm.IoUMetric")
best_metric = "mIoU"
