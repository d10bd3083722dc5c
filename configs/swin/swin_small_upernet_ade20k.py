_base_ = "../swin_upernet_ade20k.py"
model = dict(backbone=dict(arch="small"))
