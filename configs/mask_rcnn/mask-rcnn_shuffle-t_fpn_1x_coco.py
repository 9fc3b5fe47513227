_base_ = "./mask-rcnn_swin-t_fpn_1x_coco.py"

model = dict(
    backbone=dict(
        type="swin_mm.ShuffleTransformer",
        norm_cfg=dict(type="SyncBN"),
        init_cfg=dict(
            checkpoint="https://drive.google.com/drive/folders/1goDJtcnxgBAcHhZnNwrgOlG_WBftpmOS"
        ),
    )
)
