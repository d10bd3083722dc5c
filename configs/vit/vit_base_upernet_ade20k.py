_base_ = "deit_small_upernet_ade20k.py"

model = dict(
    data_preprocessor=dict(mean=[127.5, 127.5, 127.5], std=[127.5, 127.5, 127.5]),
    backbone=dict(type="densevit.ViT", arch="base"),
    neck=dict(in_channels=[768] * 4),
    decode_head=dict(in_channels=[768] * 4),
    auxiliary_head=dict(in_channels=768),
)
