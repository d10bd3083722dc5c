_base_ = "../pvt_upernet_ade20k.py"
model = dict(backbone=dict(arch="b3", drop_path_rate=0.3))
