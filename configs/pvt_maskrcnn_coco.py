_base_ = [
    "_base_/models/mask_rcnn.py",
    "_base_/datasets/coco.py",
    "_base_/schedules/coco_12e.py",
    "_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.PVTv2",
        arch="b2",
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
)
train_dataloader = dict(dataset=dict(filter_cfg=dict(filter_empty_gt=True, min_size=32)))
