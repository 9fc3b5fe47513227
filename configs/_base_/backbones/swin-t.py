# A config takes one of these with `_base_.pop("backbone")`, which leaves no stray key behind.
backbone = dict(
    _delete_=True,
    type="swin_mm.SwinTransformer",
    embed_dims=96,
    depths=[2, 2, 6, 2],
    num_heads=[3, 6, 12, 24],
    window_size=7,
    drop_path_rate=0.2,
    init_cfg=dict(type="Pretrained", checkpoint="hf://timm/swin_tiny_patch4_window7_224.ms_in1k"),
)
