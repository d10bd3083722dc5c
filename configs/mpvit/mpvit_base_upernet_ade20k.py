_base_ = "../mpvit_upernet_ade20k.py"
model = dict(
    backbone=dict(arch="base", drop_path_rate=0.4),
    decode_head=dict(in_channels=[224, 368, 480, 480]),
    auxiliary_head=dict(in_channels=480),
)
