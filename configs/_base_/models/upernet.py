_base_ = ["../imports.py", "mmseg::_base_/models/upernet_swin.py"]

model = dict(
    type="swin_mm.EncoderDecoder",
    data_preprocessor=dict(size=(512, 512)),
    backbone=dict(
        _delete_=True,
        type="swin_mm.SwinTransformer",
        embed_dims=96,
        depths=[2, 2, 6, 2],
        num_heads=[3, 6, 12, 24],
        window_size=7,
        drop_path_rate=0.3,
        init_cfg=dict(
            type="Pretrained", checkpoint="hf://timm/swin_tiny_patch4_window7_224.ms_in1k"
        ),
    ),
    decode_head=dict(type="swin_mm.UPerHead", num_classes=150),
    auxiliary_head=dict(type="swin_mm.FCNHead", num_classes=150),
)
