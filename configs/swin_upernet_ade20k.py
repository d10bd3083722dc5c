_base_ = [
    "_base_/models/upernet.py",
    "_base_/datasets/ade20k.py",
    "_base_/schedules/ade20k_160k.py",
    "_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.SwinTransformer",
        arch="tiny",
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    decode_head=dict(in_channels=[96, 192, 384, 768]),
    auxiliary_head=dict(in_channels=384),
)
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(norm=dict(decay_mult=0.0), relative_bias=dict(decay_mult=0.0)))
)
