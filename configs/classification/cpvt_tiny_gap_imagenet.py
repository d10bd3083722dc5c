_base_ = "cpvt_tiny_imagenet.py"

model = dict(backbone=dict(pool="mean"))
