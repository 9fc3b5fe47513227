backbone = dict(
    type="swin_mm.ShuffleTransformer",
    norm_cfg=dict(type="SyncBN"),
    init_cfg=dict(
        checkpoint="https://drive.google.com/drive/folders/1GUBBQyDldY145vDiK-BHqivmpj3K6HK2"
    ),
)
