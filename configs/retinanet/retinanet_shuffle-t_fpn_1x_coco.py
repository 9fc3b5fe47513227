_base_ = ["./retinanet_swin-t_fpn_1x_coco.py", "../_base_/backbones/shuffle-t.py"]

model = dict(backbone=_base_.pop("backbone"))
