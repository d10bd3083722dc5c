# The rates of the `rfdetr` package: 100 epochs in batches of 16, with a rate that falls by 0.8 a block.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=1e-4),
    paramwise_cfg=dict(
        custom_keys={
            "backbone": dict(lr_mult=0.735),
            "decoder.layers": dict(lr_mult=0.7),
            **{f"backbone.blocks.{i}.": dict(lr_mult=round(0.735 * 0.8 ** (12 - i), 3)) for i in range(12)},
            **{f"backbone.{name}": dict(lr_mult=0.04) for name in ("patch_embed", "pos_embed", "cls_token")},
        }
    ),
    clip_grad=dict(max_norm=0.1),
)
# The package keeps its rate and averages the weights. A decay to zero does the same job.
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=True, T_max=100, convert_to_iter_based=True)]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=100, val_interval=1)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
auto_scale_lr = dict(enable=False, base_batch_size=16)
