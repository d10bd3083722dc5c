"""Fits a recipe's schedule to the amount of data."""

import math
from bisect import bisect

from mmengine import Config

from densevit.adapt.framing import Windows
from densevit.adapt.wishes import Wishes, recipe_of
from densevit.configure.overrides import dicts_in

FEWEST_STEPS = 500
VALIDATIONS = 10


def adapt_schedule(config: Config, images: int, windows: Windows, wishes: Wishes, changes: list[str]) -> None:
    """A batch and a number of steps that grow with the data. An epoch covers each image once."""
    rule = recipe_of(config, wishes.on_gpu)
    if images >= rule.enough and not wishes.epochs:
        return
    loader, optimizer = config.train_dataloader, config.optim_wrapper.get("optimizer", {})
    passes = config.optim_wrapper.get("accumulative_counts")  # set if the user has taken charge of the batch
    if passes:
        batch = recipe_batch = loader.batch_size * passes
    else:
        batch = recipe_batch = config.get("auto_scale_lr", {}).get("base_batch_size") or loader.batch_size
        if images < rule.enough:
            batch = min(batch, rule.batches[0 if rule.pixels else bisect((200, 2000), images)])
    recipe_batch = min(recipe_batch, rule.rate_batch)
    if batch < recipe_batch and "lr" in optimizer:
        power = 1 if optimizer.get("type") == "SGD" else 0.5  # the usual rules for SGD and for Adam
        optimizer["lr"] = float(f"{optimizer['lr'] * (batch / recipe_batch) ** power:.2g}")
    if rule.pixels and windows.pixels and not passes:  # the rate stays, as a step has as much to learn from
        batch = min(batch, max(1, round(rule.pixels / windows.pixels)))
    if rule.head_start:
        config.setdefault("head_start", rule.head_start)
    loader.batch_size = min(loader.batch_size, batch)
    config.auto_scale_lr = dict(enable=False, base_batch_size=batch)
    loader.sampler = dict(type="InfiniteSampler", shuffle=True)

    steps = math.ceil((wishes.epochs or rule.epochs) * images * windows.per_image / batch)
    if not wishes.epochs:
        steps = max(FEWEST_STEPS, 100 * math.ceil(steps / 100))
        steps = min(steps, config.train_cfg.get("max_iters") or steps)
    interval = math.ceil(steps / min(VALIDATIONS, wishes.epochs or VALIDATIONS))
    set_length(config, steps, interval)
    if wishes.is_timed:
        return
    changes.append(
        f"Schedule: {steps:,} steps of {batch} images at a learning rate of {optimizer.get('lr')}, with "
        f"validation and a checkpoint every {interval:,}."
    )


def set_length(config: Config, steps: int, interval: int) -> None:
    """Warm-up and linear decay over `steps`, with validation and a checkpoint every `interval`."""
    warm_up = min(steps // 20, 1500)
    config.train_cfg = dict(type="IterBasedTrainLoop", max_iters=steps, val_interval=interval)
    config.schedule_unit = "step"
    rise = dict(type="LinearLR", start_factor=0.001, by_epoch=False, begin=0, end=warm_up)
    fall = dict(type="PolyLR", power=1.0, eta_min=0.0, by_epoch=False, begin=warm_up, end=steps)
    config.param_scheduler = [rise, fall] if warm_up > 1 else [dict(fall, begin=0)]
    for hook in dicts_in(config.get("default_hooks")):
        if hook.get("type") == "CheckpointHook":
            hook.update(by_epoch=False, interval=interval)
        elif hook.get("type") == "LoggerHook":
            hook.update(interval=min(hook.get("interval", 50), interval), log_metric_by_epoch=False)
    config.log_processor = dict(config.get("log_processor") or {}, by_epoch=False)
