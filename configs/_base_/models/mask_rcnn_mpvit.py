# Mask R-CNN on MPViT-S, matching boxes as detectron2 does: an object's best anchor counts at any IoU,
# and a proposal counts only from IoU 0.5.
_base_ = "mask_rcnn.py"

model = dict(
    backbone=dict(
        type="densevit.MPViT",
        arch="small",
        drop_path_rate=0.2,
        norm_cfg=dict(type="SyncBN"),
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    neck=dict(in_channels=[128, 216, 288, 288]),
    train_cfg=dict(
        rpn=dict(assigner=dict(min_pos_iou=0.0)), rcnn=dict(assigner=dict(match_low_quality=False))
    ),
)
