_base_ = [
    "_base_/models/mask_rcnn.py",
    "_base_/datasets/coco_multiscale.py",
    "_base_/schedules/coco_12e.py",
    "_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.SwinTransformer",
        arch="tiny",
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    neck=dict(in_channels=[96, 192, 384, 768]),
)
optim_wrapper = dict(
    optimizer=dict(lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(norm=dict(decay_mult=0.0), relative_bias=dict(decay_mult=0.0))),
)
train_dataloader = dict(dataset=dict(filter_cfg=dict(filter_empty_gt=True, min_size=32)))
