_base_ = ["../imports.py", "../backbones/swin-t.py", "mmseg::_base_/models/upernet_swin.py"]

model = dict(
    type="swin_mm.EncoderDecoder",
    data_preprocessor=dict(size=(512, 512)),
    backbone=dict(_base_.pop("backbone"), drop_path_rate=0.3),
    decode_head=dict(type="swin_mm.UPerHead", num_classes=150),
    auxiliary_head=dict(type="swin_mm.FCNHead", num_classes=150),
)
