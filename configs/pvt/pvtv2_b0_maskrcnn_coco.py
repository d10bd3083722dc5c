_base_ = "../pvt_maskrcnn_coco.py"
model = dict(backbone=dict(arch="b0"), neck=dict(in_channels=[32, 64, 160, 256]))
