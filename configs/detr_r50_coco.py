_base_ = [
    "_base_/models/detr.py",
    "_base_/datasets/coco_boxes_multiscale.py",
    "_base_/schedules/detr_300e.py",
    "_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.FrozenResNet",
        arch="r50",
        frozen_stages=1,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    )
)
