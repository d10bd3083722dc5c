_base_ = "../pvt_upernet_ade20k.py"
model = dict(
    backbone=dict(arch="b0"),
    decode_head=dict(in_channels=[32, 64, 160, 256]),
    auxiliary_head=dict(in_channels=160),
)
