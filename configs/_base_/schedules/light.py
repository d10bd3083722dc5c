# For the light models. `densevit init` fits the length, the batch and the rate to the data.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=4e-3, betas=(0.9, 0.99), weight_decay=0.05),
    paramwise_cfg=dict(
        # The backbone's rate falls by 0.85 a block from the top.
        custom_keys={
            "backbone": dict(lr_mult=0.0125),
            **{f"backbone.{name}": dict(lr_mult=0.004) for name in ("patch_embed", "pos_embed", "cls_token")},
            **{f"backbone.blocks.{n}.": dict(lr_mult=round(0.025 * 0.85 ** (11 - n), 4)) for n in range(12)},
        },
        flat_decay_mult=0.0,
    ),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, begin=0, end=1500),
    dict(type="PolyLR", power=1.0, eta_min=0.0, by_epoch=False, begin=1500, end=160000),
]
train_cfg = dict(type="IterBasedTrainLoop", max_iters=160000, val_interval=16000)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
auto_scale_lr = dict(enable=False, base_batch_size=16)
