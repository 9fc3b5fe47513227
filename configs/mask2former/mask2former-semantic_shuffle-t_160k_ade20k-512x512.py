_base_ = [
    "./mask2former-semantic_swin-t_160k_ade20k-512x512.py",
    "../_base_/backbones/shuffle-t.py",
]

model = dict(backbone=_base_.pop("backbone"))
