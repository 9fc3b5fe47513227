backbone = dict(
    depths=[2, 2, 18, 2],
    init_cfg=dict(checkpoint="hf://timm/swin_small_patch4_window7_224.ms_in1k"),
)
