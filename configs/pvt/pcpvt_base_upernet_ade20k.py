_base_ = "pcpvt_small_upernet_ade20k.py"
model = dict(backbone=dict(arch="base", drop_path_rate=0.3))
