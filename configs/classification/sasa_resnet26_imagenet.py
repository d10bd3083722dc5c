_base_ = "sasa_resnet50_imagenet.py"

model = dict(backbone=dict(arch="resnet26"))
