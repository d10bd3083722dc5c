"""Rows for whole models: a training step, or an image to its prediction."""

from copy import deepcopy
from dataclasses import replace

from densevit.benchmark.measurement import Figures, measure
from densevit.benchmark.models import output_error, random_model, share_weights
from densevit.benchmark.speed.peers import MISSING, configs_for
from densevit.benchmark.speed.row import NotRun, Trial, within_tolerance
from densevit.benchmark.steps import our_step, stock_step
from densevit.errors import UserError
from densevit.tasks import task_of
from densevit.tasks.base import Size

SMALL_SIZE = (64, 96)
CHECKED_SIZE = (160, 224)


def step(
    name: str,
    size: Size,
    batches: tuple[int, int],
    trial: Trial,
    training: bool = True,
    compiled: bool = False,
    checked: Size = CHECKED_SIZE,
) -> Figures:
    """`batches` are those on a GPU and on a CPU. With `compiled`, both sides are.

    Outputs are compared on an image of the `checked` size.
    Beside compiled code of ours runs the eager model, to find when compiling has paid off.
    """
    setting = trial.setting
    images = trial.batch(batches)
    if compiled and setting.compile == "off":
        setting = replace(setting, compile="blocks")
    if setting.small:
        size = SMALL_SIZE
    config, peer = configs_for(name, trial)
    result: Figures = {"work": f"{name}, {images}x{size[0]}x{size[1]}"}
    ours, sides = random_model(config, size).to(setting.device), {}
    batch = task_of(config).random_batch(config, images, size, training)
    if peer is None:
        result["note"] = MISSING
    else:
        theirs = random_model(peer, size).to(setting.device)
        if not share_weights(ours, theirs):
            raise UserError(f"the weights of {peer.filename} do not fit {name}, so it is another model")
        result["error"] = within_tolerance(output_error(ours, theirs, config, min(size, checked)))
        sides["peer"] = stock_step(theirs, peer, batch, setting, training, compiled)
    if setting.compile != "off":
        sides["eager"] = our_step(deepcopy(ours), config, batch, setting.eager, training)
    sides["ours"] = our_step(ours, config, batch, setting, training)
    return result | {"sides": measure(sides, setting, trial.counts)}


def precision_gain(name: str, size: Size, images: int, trial: Trial) -> Figures:
    """Our training step against itself in float32."""
    setting = trial.setting
    if setting.precision == "fp32":
        raise NotRun("needs --precision bf16 or fp16")
    if setting.small:
        size, images = SMALL_SIZE, 2
    config, _ = configs_for(name, trial)
    batch = task_of(config).random_batch(config, images, size, labelled=True)
    sides = {
        side: our_step(random_model(config, size), config, batch, replace(setting, precision=precision), True)
        for side, precision in (("ours", setting.precision), ("peer", "fp32"))
    }
    work = f"{name}, {images}x{size[0]}x{size[1]}"
    return {"work": work, "note": "the peer is ours in fp32", "sides": measure(sides, setting, trial.counts)}
