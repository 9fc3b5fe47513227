_base_ = ["./upernet_swin-s_160k_ade20k-512x512.py", "../_base_/backbones/shuffle-s.py"]

model = dict(backbone=_base_.pop("backbone"))
