_base_ = ["./mask-rcnn_swin-t_fpn_3x_coco.py", "../_base_/backbones/swin-s.py"]

model = dict(backbone=_base_.pop("backbone"))
