"""Fits a recipe's schedule to the amount of data."""

import math
from bisect import bisect

from mmengine import Config

from densevit.configure.overrides import dicts_in
from densevit.tasks import task_of

FEWEST_STEPS = 500


def adapt_schedule(config: Config, images: int, changes: list[str]) -> None:
    """Warm-up and linear decay, with a batch and a number of steps that grow with the data."""
    rule = task_of(config).recipe
    if images >= rule.enough:
        return
    loader, optimizer = config.train_dataloader, config.optim_wrapper.get("optimizer", {})
    passes = config.optim_wrapper.get("accumulative_counts")  # set if the user has taken charge of the batch
    if passes:
        batch = recipe_batch = loader.batch_size * passes
    else:
        recipe_batch = config.get("auto_scale_lr", {}).get("base_batch_size") or loader.batch_size
        batch = min(recipe_batch, rule.batches[bisect((200, 2000), images)])
    if batch < recipe_batch and "lr" in optimizer:
        power = 1 if optimizer.get("type") == "SGD" else 0.5  # the usual rules for SGD and for Adam
        optimizer["lr"] = float(f"{optimizer['lr'] * (batch / recipe_batch) ** power:.2g}")
    loader.batch_size = min(loader.batch_size, batch)
    config.auto_scale_lr = dict(enable=False, base_batch_size=batch)
    loader.sampler = dict(type="InfiniteSampler", shuffle=True)

    steps = max(FEWEST_STEPS, 100 * math.ceil(rule.epochs * images / batch / 100))
    steps = min(steps, config.train_cfg.get("max_iters") or steps)
    interval, warm_up = math.ceil(steps / 10), min(steps // 20, 1500)
    config.train_cfg = dict(type="IterBasedTrainLoop", max_iters=steps, val_interval=interval)
    rise = dict(type="LinearLR", start_factor=0.001, by_epoch=False, begin=0, end=warm_up)
    fall = dict(type="PolyLR", power=1.0, eta_min=0.0, by_epoch=False, begin=warm_up, end=steps)
    config.param_scheduler = [rise, fall] if warm_up > 1 else [dict(fall, begin=0)]
    for hook in dicts_in(config.get("default_hooks")):
        if hook.get("type") == "CheckpointHook":
            hook.update(by_epoch=False, interval=interval)
        elif hook.get("type") == "LoggerHook":
            hook.update(interval=min(hook.get("interval", 50), interval), log_metric_by_epoch=False)
    config.log_processor = dict(config.get("log_processor") or {}, by_epoch=False)
    changes.append(
        f"Schedule: {steps:,} steps of {batch} images at a learning rate of {optimizer.get('lr')}, with "
        f"validation and a checkpoint every {interval:,}."
    )
