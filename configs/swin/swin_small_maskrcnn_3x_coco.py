_base_ = "swin_tiny_maskrcnn_3x_coco.py"
model = dict(backbone=dict(arch="small"))
