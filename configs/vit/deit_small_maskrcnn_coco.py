_base_ = [
    "../_base_/models/mask_rcnn.py",
    "../_base_/datasets/coco_multiscale.py",
    "../_base_/schedules/coco_12e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.DeiT",
        arch="small",
        output_norm=True,
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    neck=[
        dict(type="densevit.Pyramid", in_channels=[384] * 4),
        dict(type="FPN", in_channels=[384] * 4, out_channels=256, num_outs=5),
    ],
)
optim_wrapper = dict(
    optimizer=dict(lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(
        flat_decay_mult=0.0, custom_keys=dict(cls_token=dict(decay_mult=0.0), pos_embed=dict(decay_mult=0.0))
    ),
)
