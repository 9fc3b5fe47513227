_base_ = [
    "../_base_/repairs.py",
    "../_base_/backbones/swin-t.py",
    "mmseg::mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py",
]

custom_imports = dict(imports=["swin_mm"])
runner_type = "swin_mm.Runner"
model = dict(
    type="swin_mm.EncoderDecoder",
    backbone=dict(_base_.pop("backbone"), drop_path_rate=0.3),
    decode_head=dict(type="swin_mm.Mask2FormerHead", in_channels=[96, 192, 384, 768]),
)
train_dataloader = dict(num_workers=None)  # as many as the machine allows
optim_wrapper = dict(constructor="swin_mm.NoDecayConstructor")
effective_batch_size = 16
val_evaluator = dict(type="swin_mm.IoUMetric")
test_evaluator = dict(type="swin_mm.IoUMetric")
