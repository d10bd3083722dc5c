_base_ = "../pvt_upernet_ade20k.py"
# Incomplete patches are padded, as in mmseg's config.
model = dict(backbone=dict(type="densevit.PCPVT", arch="small", drop_path_rate=0.2, pad_patches=True))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(peg=dict(decay_mult=0.0))))
