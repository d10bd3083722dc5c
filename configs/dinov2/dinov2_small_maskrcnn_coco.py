_base_ = "../vit/deit_small_maskrcnn_coco.py"

model = dict(backbone=dict(type="densevit.DINOv2", stride=16))
# The published features are worth keeping, so the backbone learns slowly and does not decay.
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(_delete_=True, backbone=dict(lr_mult=0.1, decay_mult=0.0)))
)
