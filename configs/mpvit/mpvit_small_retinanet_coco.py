_base_ = [
    "../_base_/models/retinanet.py",
    "../_base_/datasets/coco_boxes.py",
    "../_base_/schedules/coco_90k.py",
    "../_base_/runtime.py",
]
