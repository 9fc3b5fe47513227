_base_ = ["./adamw.py", "mmseg::_base_/default_runtime.py"]

optim_wrapper = dict(optimizer=dict(lr=6e-5, weight_decay=0.01))
train_cfg = dict(type="IterBasedTrainLoop", max_iters=160000, val_interval=16000)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, by_epoch=False, begin=0, end=1500),
    dict(type="PolyLR", power=1.0, eta_min=0.0, by_epoch=False, begin=1500, end=160000),
]
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=16000),
    visualization=dict(type="SegVisualizationHook"),
)
