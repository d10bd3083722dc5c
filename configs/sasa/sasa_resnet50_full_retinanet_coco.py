# Attention in the stem, the FPN and the heads too.
_base_ = "sasa_resnet50_retinanet_coco.py"

model = dict(
    backbone=dict(stem="attention"),
    neck=dict(_delete_=True, type="densevit.AttentionFPN", in_channels=[512, 1024, 2048], start_level=0),
    bbox_head=dict(type="densevit.AttentionRetinaHead"),
)
