_base_ = "rfdetr_seg_small_coco.py"
crop_size = (312, 312)
model = dict(backbone=dict(image_size=312, windows=1))
