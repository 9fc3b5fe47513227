_base_ = "./upernet_swin-s_160k_ade20k-512x512.py"

model = dict(
    data_preprocessor=dict(size=(640, 640)),
    backbone=dict(
        embed_dims=192,
        num_heads=[6, 12, 24, 48],
        init_cfg=dict(checkpoint="hf://timm/swin_large_patch4_window7_224.ms_in22k"),
    ),
    decode_head=dict(in_channels=[192, 384, 768, 1536]),
    auxiliary_head=dict(in_channels=768),
)

_base_.train_dataloader.dataset.pipeline[2].scale = (2560, 640)
_base_.train_dataloader.dataset.pipeline[3].crop_size = (640, 640)
_base_.val_dataloader.dataset.pipeline[1].scale = (2560, 640)
_base_.test_dataloader.dataset.pipeline[1].scale = (2560, 640)
_base_.tta_pipeline[1].transforms[0] = [
    dict(type="Resize", scale=(int(2560 * ratio), int(640 * ratio)), keep_ratio=True)
    for ratio in _base_.img_ratios
]
crop_size = (640, 640)
train_pipeline = _base_.train_dataloader.dataset.pipeline
test_pipeline = _base_.test_dataloader.dataset.pipeline  # mmseg.apis reads this one
