_base_ = "pcpvt_small_upernet_ade20k.py"
model = dict(backbone=dict(arch="large", drop_path_rate=0.3))
