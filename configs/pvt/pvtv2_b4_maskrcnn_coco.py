_base_ = "../pvt_maskrcnn_coco.py"
model = dict(backbone=dict(arch="b4"))
# The authors trained this size in batches of 8.
optim_wrapper = dict(optimizer=dict(lr=2e-4 / 1.4))
auto_scale_lr = dict(base_batch_size=8)
