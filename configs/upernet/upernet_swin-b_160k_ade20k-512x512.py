_base_ = ["./upernet_swin-s_160k_ade20k-512x512.py", "../_base_/backbones/swin-b.py"]

model = dict(
    backbone=_base_.pop("backbone"),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
