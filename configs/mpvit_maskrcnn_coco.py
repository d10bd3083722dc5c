_base_ = [
    "_base_/models/mask_rcnn_mpvit.py",
    "_base_/datasets/coco.py",
    "_base_/schedules/coco_90k.py",
    "_base_/runtime.py",
]
