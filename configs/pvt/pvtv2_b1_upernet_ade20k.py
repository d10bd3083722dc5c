_base_ = "../pvt_upernet_ade20k.py"
model = dict(backbone=dict(arch="b1"))
