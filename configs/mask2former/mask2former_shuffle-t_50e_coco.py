_base_ = ["./mask2former_swin-t_50e_coco.py", "../_base_/backbones/shuffle-t.py"]

model = dict(backbone=_base_.pop("backbone"))
