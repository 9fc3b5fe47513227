backbone = dict(
    embed_dims=128,
    depths=[2, 2, 18, 2],
    num_heads=[4, 8, 16, 32],
    drop_path_rate=0.3,
    init_cfg=dict(checkpoint="hf://timm/swin_base_patch4_window7_224.ms_in1k"),
)
