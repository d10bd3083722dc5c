_base_ = "../mpvit_maskrcnn_coco.py"
model = dict(backbone=dict(arch="base", drop_path_rate=0.4), neck=dict(in_channels=[224, 368, 480, 480]))
