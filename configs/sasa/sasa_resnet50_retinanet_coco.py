# Attention in the backbone, with a convolutional stem, FPN and heads. From scratch, at 640 pixels.
_base_ = [
    "../_base_/models/retinanet.py",
    "../_base_/datasets/coco_boxes.py",
    "../_base_/schedules/coco_150e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(type="densevit.SASAResNet", arch="resnet50", drop_path_rate=0.0, init_cfg=None),
    neck=dict(in_channels=[512, 1024, 2048], add_extra_convs="on_output"),
)
_base_.train_pipeline[2:3] = [
    dict(type="RandomResize", scale=(640, 640), ratio_range=(0.8, 1.2), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(640, 640), allow_negative_crop=True),
]
_base_.test_pipeline[1].scale = (640, 640)
train_dataloader = dict(dataset=dict(pipeline=_base_.train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
