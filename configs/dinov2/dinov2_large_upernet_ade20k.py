_base_ = "dinov2_small_upernet_ade20k.py"

model = dict(
    backbone=dict(arch="large"),
    neck=dict(in_channels=[1024] * 4),
    decode_head=dict(in_channels=[1024] * 4),
    auxiliary_head=dict(in_channels=1024),
)
