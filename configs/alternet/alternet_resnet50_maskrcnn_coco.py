# No ImageNet weights were published: give a classifier's checkpoint with --pretrained.
_base_ = [
    "../_base_/models/mask_rcnn.py",
    "../_base_/datasets/coco_multiscale.py",
    "../_base_/schedules/coco_12e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.AlterNet", arch="resnet50", drop_path_rate=0.1, norm_cfg=dict(type="SyncBN")
    ),
    neck=dict(in_channels=[256, 512, 1024, 2048]),
)
optim_wrapper = dict(optimizer=dict(lr=1e-4, weight_decay=0.05), paramwise_cfg=dict(flat_decay_mult=0.0))
