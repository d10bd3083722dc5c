_base_ = "mpvit_small_retinanet_3x_coco.py"
model = dict(backbone=dict(arch="tiny", drop_path_rate=0.1), neck=dict(in_channels=[176, 216, 216]))
