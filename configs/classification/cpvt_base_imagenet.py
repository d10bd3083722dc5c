_base_ = "cpvt_small_imagenet.py"

model = dict(backbone=dict(arch="base"))
