_base_ = "./cascade-mask-rcnn_swin-s_fpn_3x_coco.py"

model = dict(
    backbone=dict(
        embed_dims=128,
        num_heads=[4, 8, 16, 32],
        drop_path_rate=0.3,
        init_cfg=dict(checkpoint="hf://timm/swin_base_patch4_window7_224.ms_in1k"),
    ),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
