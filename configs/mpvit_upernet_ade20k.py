_base_ = [
    "_base_/models/upernet.py",
    "_base_/datasets/ade20k.py",
    "_base_/schedules/ade20k_160k.py",
    "_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.MPViT",
        arch="small",
        drop_path_rate=0.2,
        norm_cfg=dict(type="SyncBN"),
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    decode_head=dict(in_channels=[128, 216, 288, 288]),
    auxiliary_head=dict(in_channels=288),
)
