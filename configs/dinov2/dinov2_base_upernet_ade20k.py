_base_ = "dinov2_small_upernet_ade20k.py"

model = dict(
    backbone=dict(arch="base"),
    neck=dict(in_channels=[768] * 4),
    decode_head=dict(in_channels=[768] * 4),
    auxiliary_head=dict(in_channels=768),
)
