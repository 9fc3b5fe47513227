_base_ = [
    "../_base_/models/mask-rcnn.py",
    "../_base_/datasets/coco.py",
    "../_base_/schedules/coco_1x.py",
]

model = dict(backbone=dict(drop_path_rate=0.1))
