# Attention in the stem too.
_base_ = "sasa_resnet50_imagenet.py"

model = dict(backbone=dict(stem="attention"))
