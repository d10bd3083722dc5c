# SASA's schedule: 130 epochs in batches of 4096. Its slow BatchNorm statistics come from the weight average.
# The weight decay is our choice.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="SGD", lr=1.6, momentum=0.9, nesterov=True, weight_decay=1e-4),
    paramwise_cfg=dict(flat_decay_mult=0.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-3, by_epoch=True, end=10, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=True, convert_to_iter_based=True),
]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=130, val_interval=1)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
auto_scale_lr = dict(enable=False, base_batch_size=4096)
# The average follows the weights closely at first, so that it also suits a short run.
custom_hooks = [
    dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=1e-4, gamma=10, update_buffers=True)
]
