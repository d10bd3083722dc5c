"""Sets a training run up, new or resumed."""

from copy import copy, deepcopy
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import barrier
from torch.nn.modules.batchnorm import _BatchNorm

from densevit.checkpoints.normalisation import normalisation_of
from densevit.checkpoints.reading import State
from densevit.configure.overrides import dicts_in
from densevit.console import say, warn
from densevit.engine.acceleration.prover import Prover, check_compilation
from densevit.engine.acceleration.sizing import plan_passes
from densevit.engine.acceleration.workload import FastPath, Workload, training_loss
from densevit.engine.batches.batch_plan import BatchPlan, iterations_per_step, plan_batch, recipe_total
from densevit.engine.batches.order import SharedOrder
from densevit.engine.batches.step_loader import StepLoader
from densevit.engine.batches.workers import count_workers, with_workers
from densevit.engine.hardware.precision import precision_for
from densevit.engine.logs import muted
from densevit.engine.optimizer import optimizer_state
from densevit.engine.runner import Runner
from densevit.engine.step import TrainStep
from densevit.engine.training.best_report import BestReport
from densevit.engine.training.fingerprint import fingerprints
from densevit.engine.training.head_start import HeadStart
from densevit.engine.training.history import scalars
from densevit.engine.training.loop import TrainLoop
from densevit.engine.training.monitor import check_schedule
from densevit.engine.training.pacing import Budget, Pace
from densevit.engine.training.resuming import Resumption
from densevit.engine.training.saving import Saver
from densevit.engine.training.starting import start
from densevit.engine.training.state import TrainState
from densevit.engine.training.teaching import Teaching
from densevit.engine.work_folder import LAST_CONFIG
from densevit.errors import UserError
from densevit.files import replacing
from densevit.models.build import building
from densevit.tasks import task_of

SURVEYED_IMAGES = 32


class Trainer(Runner):
    """`precision` is as for `choose_precision`, and `compilation` is one of `COMPILATIONS`."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        precision: str,
        compilation: str,
        resumed: Resumption | None,
        budget: Budget | None = None,
    ) -> None:
        self.fixed_size = task_of(config).trains_at_one_size(config)
        torch.backends.cudnn.benchmark = (config.get("env_cfg") or {}).get("cudnn_benchmark", self.fixed_size)
        super().__init__(config, device, resumed.meta["seed"] if resumed else None)
        self.precision = precision_for(self.model, config, precision, device, training=True)
        check_compilation(compilation, not self.fixed_size)
        self.compilation = compilation
        self.resumed, self.budget = resumed, None if resumed else budget
        self.first_step = resumed.step if resumed else 0
        self._resume = resumed is not None  # hooks read this

    def train(self, report: bool = False) -> torch.nn.Module:
        """With `report`, best.pth comes with report.html and metrics.json."""
        config, resumed = self.cfg, self.resumed
        plan = plan_batch(config, self.world_size)
        stated = normalisation_of(self.model)
        with building("starting weights"):
            origin = start(self.model, config, resumed)
        if (adopted := normalisation_of(self.model)) and adopted != stated:
            self._state_normalisation(adopted)
        self.register_hook(origin)
        if self.distributed:
            self.distribute()
        with building("optim_wrapper"):
            step = TrainStep(self.model, self._scaled_optimizer(plan), self.precision)
        self.optim_wrapper = step.optim_wrapper
        origin.adjust_rates(step.optimizer)
        loader, path, in_use = self._plan(plan, step.model)
        path.compile(self._workload(step.model, loader))
        if config.get("val_dataloader"):
            self._val_loop = self.build_evaluation("val", "fp32")
        is_new = config.get("head_start") and not resumed and not isinstance(origin, Teaching)
        head_start = HeadStart(config, step.model, self.precision) if is_new else None
        if self.budget:
            with path.active():
                self._pace(self.budget, loader, head_start)
        if self.val_loop:
            self.val_loop.every = (config.get("time_limit") or {}).get("val_every", 1)
        state = self._state(loader)
        saving = (config.get("default_hooks") or {}).get("checkpoint") or {}
        saver = Saver(
            state, self.folder, saving, partial(self._snapshot, step, loader), task_of(config).scores
        )
        self._train_loop = loop = TrainLoop(self, state, loader, step, saver)
        if report and self.val_loop:
            loop.report = BestReport(config, step.model, self.val_loop)
        if config.get("param_scheduler"):
            with building("param_scheduler"):
                self.param_schedulers = self.build_param_scheduler(self._schedule(state, loader))
            check_schedule(self.param_schedulers, state)
        self.fingerprints = fingerprints(
            config, loader.dataset, self.val_loop and self.val_dataloader.dataset
        )
        self.call_hook("before_run")
        if resumed:
            resumed.check_data(loader, state.by_epoch, self.fingerprints)
            resumed.check_model(step.model)
            if resumed.in_place and self.val_loop:
                saver.rescore_best(self.fingerprints["val"], partial(self._score, step.model))
            resumed.restore(state, step, self.call_hook)
            loop.replay()
        self._announce(loader.plan, in_use)
        self._enter_folder(saver)
        with path.active():
            if head_start:
                head_start.run(self._spare(loader), state.max_iters)
            loop.run()
        self.call_hook("after_run")
        return self.model

    def _state_normalisation(self, adopted: dict[str, Any]) -> None:
        """The hosts' tools take it from a checkpoint's config alone."""
        for part in dicts_in([self.cfg.model.get("data_preprocessor"), self.cfg.get("data_preprocessor")]):
            if part.get("mean"):
                part.update({key: adopted[key][: len(part[key])] for key in ("mean", "std")})
        self._rewrite_config()

    def _rewrite_config(self) -> None:
        self.__dict__.pop("config_text", None)
        self.dump_config()

    def _state(self, loader: StepLoader) -> TrainState:
        # A run keeps its stride, so that other GPUs and other passes leave its schedule as it is.
        stride = self.resumed.meta.get("stride", 1) if self.resumed else iterations_per_step(self.cfg)
        return TrainState.at(self.first_step, self.cfg.train_cfg, len(loader), stride)

    def _schedule(self, state: TrainState, loader: StepLoader) -> Any:
        """The config's schedulers, with the lengths that mmengine would tell them in iterations."""
        schedule = deepcopy(self.cfg.param_scheduler)
        if state.stride > 1:
            say(f"As in mmengine, each pass is an iteration, so the run has {state.max_iters:,} steps.")
            for part in (part for part in dicts_in(schedule) if "type" in part):
                part.setdefault("epoch_length", len(loader) * state.stride)
                if not part.get("by_epoch", True):
                    part.setdefault("end", state.max_iters * state.stride)
        return schedule

    def _spare(self, loader: StepLoader) -> StepLoader:
        """Other samples than the run's, which it leaves as they are."""
        return StepLoader(loader.source, loader.plan, self.rank, self.seed + 1, 0, self.device)

    def _pace(self, budget: Budget, loader: StepLoader, head_start: HeadStart | None) -> None:
        config = self.cfg
        step = TrainStep(self.model, config.optim_wrapper, self.precision)
        pace = Pace.measure(step, self._spare(loader), self.val_loop, head_start, budget)
        self.model.train()
        if budget.minutes:
            pace.fit(config, budget, len(self.val_dataloader) if self.val_loop else 0)
            self._rewrite_config()
        else:
            state = self._state(loader)
            length = state.max_epochs if state.by_epoch else state.max_iters * state.stride
            pace.announce(state.max_iters, ceil(length / config.train_cfg.get("val_interval", length)))

    def _scaled_optimizer(self, plan: BatchPlan) -> dict[str, Any]:
        options = deepcopy(self.cfg.optim_wrapper)
        scaling = self.cfg.get("auto_scale_lr") or {}
        if scaling.get("enable"):
            if not scaling.get("base_batch_size"):
                raise UserError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
            options.optimizer.lr *= plan.total / scaling["base_batch_size"]
            say(f"Scaled the learning rate by {plan.total}/{scaling['base_batch_size']}.")
        return options

    def _plan(self, plan: BatchPlan, model: torch.nn.Module) -> tuple[StepLoader, FastPath, str]:
        """The loader, the way to run its passes, and a line on that."""
        options = task_of(self.cfg).train_loader(self.cfg)
        workers = count_workers(options.get("num_workers", 0), plan.passes, self.device)
        with building("train_dataloader"), muted():
            source = self.build_dataloader(
                dict(with_workers(options, workers), batch_size=plan.size), self.seed
            )
        if len(source.dataset) == 0:
            raise UserError(
                "The training set is empty. Check its paths and filter_cfg with `densevit check`."
            )
        self.visualizer.dataset_meta = getattr(source.dataset, "metainfo", {})

        def loader_for(plan: BatchPlan) -> StepLoader:
            return StepLoader(source, plan, self.rank, self.seed, self.first_step, self.device)

        config, plans, own = self.cfg, [plan], loader_for(plan)
        if recipe_total(config) and isinstance(own.order, SharedOrder):
            if self.resumed and (earlier := self.resumed.plan_for(plan, options.get("batch_size"))):
                plans = [earlier]
            elif self.device.type == "cuda" and task_of(config).whole_batch_norm(config):
                plans = plan.enlargements()
        if self.device.type != "cuda":
            return loader_for(plans[0]), FastPath.forced(self.compilation), ""
        state = self._state(own)
        steps = state.max_iters - state.iter
        if self.budget and self.budget.minutes:
            cost = Prover(self._workload(model, own), together=True).eager()
            steps = int(self.budget.seconds_left() / (cost.seconds * plan.passes)) if cost.seconds else 0
        plan, path, in_use = plan_passes(
            plan, plans, lambda each: self._workload(model, loader_for(each)), steps, self.compilation
        )
        return loader_for(plan), path, in_use

    def _workload(self, model: torch.nn.Module, loader: StepLoader) -> Workload:
        def load() -> list[Any]:
            # Enough to meet the largest images.
            steps = ceil(max(2, SURVEYED_IMAGES / loader.plan.size) / loader.plan.passes)
            return [batch.data for passes in loader.take(steps) for batch in passes]

        settings = repr((self.cfg.model, self.cfg.train_dataloader.dataset, loader.plan.size))
        return Workload(model, training_loss, load, self.precision, True, not self.fixed_size, settings)

    def _score(self, model: torch.nn.Module, weights: State) -> dict[str, float]:
        """Without hooks, which would put a weight average in their place."""
        model.load_state_dict(weights)
        evaluation = copy(self.val_loop)
        evaluation.call_hook = lambda *names, **arguments: None
        return scalars(evaluation.run())

    def _snapshot(self, step: TrainStep, loader: StepLoader, resumable: bool) -> dict[str, Any]:
        meta = dict(
            cfg=self.config_text,
            dataset_meta=getattr(loader.dataset, "metainfo", {}),
            normalisation=normalisation_of(step.model),
            seed=self.seed,
            iter=self.iter,
            epoch=self.epoch,
            stride=self.train_loop.state.stride,
            batch=vars(loader.plan),
            steps_per_epoch=len(loader),
            fingerprints=self.fingerprints,
        )
        checkpoint = dict(meta=meta, state_dict=step.model.state_dict())
        if resumable:
            checkpoint["optimizer"] = optimizer_state(step.optimizer, step.model)
            checkpoint["loss_scaler"] = step.scaler.state_dict()
        self.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        return checkpoint

    def _announce(self, plan: BatchPlan, in_use: str) -> None:
        recipe = recipe_total(self.cfg)
        why = ", as in the recipe" if recipe == plan.total else ""
        say(f"Training on {self.device} in {self.precision}, seed {self.seed}: {plan}{why}.")
        learns_norms = any(isinstance(part, _BatchNorm) and part.training for part in self.model.modules())
        if plan.passes > 1 and learns_norms and task_of(self.cfg).whole_batch_norm(self.cfg):
            seen = plan.size * plan.processes
            say(f"BatchNorm sees {seen} of them at a time, where the recipe's sees all {plan.total}.")
        if in_use:
            say(in_use)
        if recipe not in (None, plan.total):
            warn(f"The recipe has {recipe} images a step. --auto-scale-lr adapts its learning rate instead.")
        say(f"The log is {self.logger.log_file}")

    def _enter_folder(self, saver: Saver) -> None:
        """Comes last, so that a run which fails to start leaves the folder as it was."""
        if self.resumed and self.resumed.in_place:
            saver.last = self.resumed.path
            return
        barrier()  # the weights may have come from this folder
        if self.rank == 0:
            self.folder.make_way()
            with replacing(self.folder.path / LAST_CONFIG) as file:
                file.write(self.config_text.encode())
        if self.resumed:
            saver.after_step(needed=True)

    @property
    def last_checkpoint(self) -> Path:
        return self.train_loop.saver.last
