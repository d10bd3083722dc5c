_base_ = "mpvit_small_maskrcnn_3x_coco.py"
model = dict(backbone=dict(arch="tiny", drop_path_rate=0.1), neck=dict(in_channels=[96, 176, 216, 216]))
