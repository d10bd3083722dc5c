_base_ = [
    "../_base_/models/retinanet.py",
    "../_base_/datasets/coco_boxes_multiscale.py",
    "../_base_/schedules/coco_270k.py",
    "../_base_/runtime.py",
]
