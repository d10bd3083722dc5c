_base_ = [
    "../_base_/models/mask_rcnn_mpvit.py",
    "../_base_/datasets/coco_multiscale.py",
    "../_base_/schedules/coco_270k.py",
    "../_base_/runtime.py",
]
