# No ImageNet weights were published: give a classifier's checkpoint with --pretrained.
_base_ = "../vit/deit_small_upernet_ade20k.py"

model = dict(backbone=dict(type="densevit.CPVT", init_cfg=None))
