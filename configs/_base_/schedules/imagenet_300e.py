# DeiT's schedule: 300 epochs in batches of 1024. Biases, norms, tokens and position tables do not decay.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05),
    paramwise_cfg=dict(
        flat_decay_mult=0.0,
        custom_keys=dict(
            cls_token=dict(decay_mult=0.0), pos_embed=dict(decay_mult=0.0), relative_bias=dict(decay_mult=0.0)
        ),
    ),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-3, by_epoch=True, end=5, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=1e-5, by_epoch=True, convert_to_iter_based=True),
]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=300, val_interval=1)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
auto_scale_lr = dict(enable=False, base_batch_size=1024)
# The average follows the weights closely at first, so that it also suits a short run.
custom_hooks = [
    dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=4e-5, gamma=10, update_buffers=True)
]
