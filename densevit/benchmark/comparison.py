"""Measures configs for `densevit benchmark`, each beside the peer if there is one."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mmengine import Config

from densevit.benchmark.entries import Entry
from densevit.benchmark.measurement import Figures, measure
from densevit.benchmark.models import output_error, random_model, share_weights
from densevit.benchmark.setting import Setting
from densevit.benchmark.steps import our_step, stock_step
from densevit.configure.parts import require_parts, test_set_of
from densevit.configure.splits import tested_split
from densevit.engine.hardware.precision import precision_for
from densevit.engine.runs import test
from densevit.errors import UserError
from densevit.models.build import scope_of
from densevit.tasks import task_of
from densevit.tasks.base import Size
from densevit.trained import ModelFile


@dataclass(frozen=True)
class Job:
    """One kind of step. Without a size, it is the config's usual one."""

    setting: Setting
    precision: str  # as asked for: "auto" depends on the model
    training: bool
    images: int
    size: Size | None = None

    @property
    def name(self) -> str:
        return "training" if self.training else "prediction"


def check_comparable(entries: Sequence[Entry], peer: Entry | None, jobs: Sequence[Job]) -> None:
    needed = ["model", *(["optim_wrapper"] if any(job.training for job in jobs) else [])]
    for entry in [*entries, *([peer] if peer else [])]:
        require_parts(entry.config, *needed)
    for entry in entries:
        if peer and task_of(entry.config) != task_of(peer.config):
            raise UserError(
                f"{entry.name} is for {task_of(entry.config)} and {peer.name} for {task_of(peer.config)}. "
                "Give --against a model for the same task."
            )


def compare(config: Config, peer: Config | None, job: Job) -> Figures:
    """The figures of both sides, and the error between their outputs if they can share weights."""
    size, setting = job.size or task_of(config).usual_size(config), job.setting
    with setting.applied(), scope_of(config):
        ours, stock = random_model(config, size), {}
        precision = precision_for(ours, config, job.precision, setting.device, job.training)
        setting = replace(setting, precision=precision)
        result: Figures = dict(images=job.images, size=size, precision=precision)
        if peer is not None:
            theirs = random_model(peer, size)
            if share_weights(ours, theirs):
                result["error"] = output_error(
                    ours.to(setting.device), theirs.to(setting.device), config, size
                )
            batch = task_of(peer).random_batch(peer, job.images, size, job.training)
            stock["peer"] = stock_step(theirs, peer, batch, setting, job.training)
        batch = task_of(config).random_batch(config, job.images, size, job.training)
        sides = {"ours": our_step(ours, config, batch, setting, job.training)} | stock
        return result | {"sides": measure(sides, setting)}


def score(config: Config, weights: ModelFile, device: str, precision: str, folder: Path) -> Figures:
    """The headline scores of `densevit test` in per cent, the data that they are for, and any published."""
    config.work_dir = str(folder)
    scores = task_of(config).headline(test(config, weights, device, precision))
    result: Figures = dict(scores=scores, weights=str(weights))
    result["data"] = f"the {tested_split(config)} split in {test_set_of(config).get('data_root') or '.'}"
    return result | ({"published": asdict(weights.published)} if weights.published else {})
