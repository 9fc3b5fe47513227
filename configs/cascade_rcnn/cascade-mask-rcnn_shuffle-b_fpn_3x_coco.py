_base_ = ["./cascade-mask-rcnn_swin-b_fpn_3x_coco.py", "../_base_/backbones/shuffle-b.py"]

model = dict(backbone=_base_.pop("backbone"))
