_base_ = "mpvit_small_retinanet_coco.py"
model = dict(backbone=dict(arch="xsmall", drop_path_rate=0.1), neck=dict(in_channels=[192, 256, 256]))
