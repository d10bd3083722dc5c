_base_ = "pcpvt_small_upernet_ade20k.py"
# The authors' config says drop path 0.3, but their model ignores that and trains with 0.2.
model = dict(backbone=dict(arch="base"))
