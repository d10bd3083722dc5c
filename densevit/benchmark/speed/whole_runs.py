"""Rows that read images from the disk: the loader beside the step, and a whole training run."""

import sys
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from mmengine import Config
from mmengine.runner import Runner

from densevit.benchmark.measurement import WARMUP_CALLS, Figures, timed
from densevit.benchmark.models import random_model
from densevit.benchmark.speed.children import run_child
from densevit.benchmark.speed.peers import MISSING, configs_for
from densevit.benchmark.speed.row import NotRun, Trial
from densevit.benchmark.steps import our_step
from densevit.configure.overrides import dicts_in, set_data_root, set_pretrained
from densevit.configure.writing import write_config
from densevit.data.scenes import write_scenes
from densevit.engine.batches.batch_plan import BatchPlan, plan_batch
from densevit.engine.batches.step_loader import StepLoader
from densevit.engine.batches.workers import count_workers, with_workers
from densevit.models.build import scope_of
from densevit.tasks import task_of

PHOTO = (683, 512)  # a usual width and height in ADE20K

# Importing densevit supplies mmcv's operations, and changes nothing else.
_STOCK_TRAIN = (
    "import sys, densevit; from mmengine import Config; from mmengine.runner import Runner; "
    "Runner.from_cfg(Config.fromfile(sys.argv[1])).train()"
)


def loading(name: str, trial: Trial) -> Figures:
    """The time to load a step's images, with the step as the peer. Loading keeps up at a ratio above 1."""
    setting = trial.setting
    config, _ = configs_for(name, trial)
    recipe = plan_batch(config, processes=1)
    workers = count_workers(config.train_dataloader.num_workers, recipe.passes, setting.device)
    plan = BatchPlan(recipe.total if setting.on_gpu else recipe.size, 1, 1)
    steps = 2 if setting.small else 20 * workers  # far more than the workers can fetch ahead
    with TemporaryDirectory() as folder, scope_of(config):
        _use_scenes([config], Path(folder), setting.small)
        source = Runner.build_dataloader(with_workers(task_of(config).train_loader(config), workers), seed=0)
        with closing(StepLoader(source, plan, 0, 0, 0, setting.device).take(steps + 1)) as batches:
            batch = next(batches)[0].data  # the workers have started
            loader = timed(lambda: sum(1 for _ in islice(batches, steps)), parts=steps)
    step = our_step(
        random_model(config, task_of(config).usual_size(config)), config, batch, setting, training=True
    )
    calls = (setting.timed_calls, WARMUP_CALLS) if setting.on_gpu else (1, 0)
    rate = plan.total / loader["time"]["median"]
    return {
        "work": f"{name}, {plan.total} images, {workers} workers",
        "note": f"ours is the loader, at {rate:.0f} images a second; the peer is our step",
        "sides": {"ours": loader, "peer": timed(step.work, setting.device, *calls)},
    }


def whole_run(name: str, trial: Trial) -> Figures:
    """From starting Python to the saved checkpoint, on as many images. Each side keeps its own defaults."""
    setting = trial.setting
    if torch.cuda.is_available() and setting.device != torch.device("cuda", 0):
        raise NotRun("a stock Runner takes the first GPU, so choose the device with CUDA_VISIBLE_DEVICES")
    config, peer = configs_for(name, trial)
    images = 2400 if setting.on_gpu and not setting.small else 16
    result: Figures = {"work": f"{name}, {images} images", "note": MISSING}
    with TemporaryDirectory() as folder:
        _use_scenes([config, peer] if peer else [config], Path(folder), setting.small)
        file = _shortened(config, images // plan_batch(config, processes=1).total, Path(folder, "ours"))
        flags = ["--device", str(setting.device), "--compile", setting.compile, "--backend", setting.backend]
        sides = {"ours": timed(lambda: run_child([sys.executable, "-m", "densevit", "train", file, *flags]))}
        if peer:
            file = _shortened(peer, images // peer.train_dataloader.batch_size, Path(folder, "peer"))
            sides["peer"] = timed(lambda: run_child([sys.executable, "-c", _STOCK_TRAIN, file]))
            result["note"] = "each side at its default precision and batch"
    return result | {"sides": sides}


def _use_scenes(configs: list[Config], folder: Path, small: bool) -> None:
    root = write_scenes(folder / "data", train=16 if small else 128, val=1, size=PHOTO)
    for config in configs:
        set_data_root(config, root)
        if small:
            config.model.data_preprocessor.size = (64, 64)
            crop = next(part for part in dicts_in(config.train_dataloader) if "crop_size" in part)
            crop["crop_size"] = (64, 64)


def _shortened(config: Config, steps: int, folder: Path) -> str:
    set_pretrained(config, "none")
    config.update(work_dir=str(folder), val_cfg=None, val_dataloader=None, val_evaluator=None)
    config.train_cfg.max_iters = steps
    write_config(config, folder.with_suffix(".py"))
    return str(folder.with_suffix(".py"))
