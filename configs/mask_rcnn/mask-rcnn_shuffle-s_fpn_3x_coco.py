_base_ = ["./mask-rcnn_swin-s_fpn_3x_coco.py", "../_base_/backbones/shuffle-s.py"]

model = dict(backbone=_base_.pop("backbone"))
