_base_ = "../pvt_upernet_ade20k.py"
model = dict(backbone=dict(arch="b4", drop_path_rate=0.3))
