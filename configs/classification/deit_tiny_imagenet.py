_base_ = "deit_small_imagenet.py"

model = dict(backbone=dict(arch="tiny"))
