# No ImageNet weights were published: give a classifier's checkpoint with --pretrained.
_base_ = [
    "../_base_/models/upernet.py",
    "../_base_/datasets/ade20k.py",
    "../_base_/schedules/ade20k_160k.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.AlterNet", arch="resnet50", drop_path_rate=0.1, norm_cfg=dict(type="SyncBN")
    ),
    decode_head=dict(in_channels=[256, 512, 1024, 2048]),
    auxiliary_head=dict(in_channels=1024),
)
