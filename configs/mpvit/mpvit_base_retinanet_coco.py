_base_ = "mpvit_small_retinanet_coco.py"
model = dict(backbone=dict(arch="base", drop_path_rate=0.4), neck=dict(in_channels=[368, 480, 480]))
