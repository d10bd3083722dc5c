_base_ = [
    "../_base_/models/upernet.py",
    "../_base_/datasets/ade20k.py",
    "../_base_/schedules/ade20k_160k.py",
    "../_base_/runtime.py",
]
model = dict(
    # Whole patches in testing too, or the padding would stretch the label map.
    data_preprocessor=dict(test_cfg=dict(size_divisor=16)),
    backbone=dict(
        type="densevit.DeiT",
        arch="small",
        image_size=512,
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    neck=dict(type="densevit.Pyramid", in_channels=[384] * 4),
    decode_head=dict(in_channels=[384] * 4),
    auxiliary_head=dict(in_channels=384),
)
optim_wrapper = dict(
    paramwise_cfg=dict(
        flat_decay_mult=0.0, custom_keys=dict(cls_token=dict(decay_mult=0.0), pos_embed=dict(decay_mult=0.0))
    )
)
