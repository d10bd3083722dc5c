"""mmengine's Runner on a chosen device, with a quiet console. Training and testing build on it."""

import logging
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine import Config
from mmengine.model import (
    MMDistributedDataParallel,
    convert_sync_batchnorm,
    is_model_wrapper,
    revert_sync_batchnorm,
)
from torch import nn

from densevit.configure.writing import config_text
from densevit.console import warn
from densevit.engine.acceleration.prediction import Accelerator
from densevit.engine.batches.workers import count_workers, with_workers
from densevit.engine.evaluation import Evaluation
from densevit.engine.hardware.device import to_device
from densevit.engine.hooks import TRAINING_ONLY, default_hooks, refuse_rivals
from densevit.engine.logs import muted, quiet_logger, unique
from densevit.engine.work_folder import WorkFolder
from densevit.errors import UserError
from densevit.layers.sync_batch_norm import synchronise
from densevit.models.build import building, for_one_process
from densevit.tasks import task_of

_IGNORED = ("activation_checkpointing", "compile", "efficient_conv_bn_eval")  # these change no result
_PASSED_ON = ("custom_hooks", "data_preprocessor", "env_cfg", "log_level", "default_scope")


class Runner(mmengine.runner.Runner):
    """Builds hooks, logs and, unless given one, the model. The process group, if any, must exist already."""

    model: Any
    _hooks: list[Any]

    def __init__(
        self, config: Config, device: torch.device, seed: int | None = None, model: nn.Module | None = None
    ) -> None:
        if (kind := config.get("runner_type")) not in (None, "Runner", mmengine.runner.Runner):
            raise UserError(
                f"The config has runner_type={kind}. Remove it, or run that with mmengine's tools."
            )
        self.device = device
        self.folder = WorkFolder(config.work_dir)
        # The Runner formats the config four times, and yapf takes a second for each.
        config = Config(config.to_dict() | {"resume": False}, " ", config.filename, format_python_code=False)
        name = unique(Path(config.filename or "run").stem)
        # Every process needs the same seed: the loader derives different ones from it.
        randomness = dict(config.get("randomness") or {}, diff_rank_seed=False)
        randomness["seed"] = randomness.get("seed") if seed is None else seed
        options = deepcopy(config)
        with building("hooks or other runtime settings"):
            super().__init__(
                model=options.model if model is None else model,
                work_dir=config.work_dir,
                default_hooks=default_hooks(options),
                launcher="pytorch" if torch.distributed.is_initialized() else "none",
                visualizer=dict(options.visualizer, name=name) if options.get("visualizer") else None,
                randomness=randomness,
                experiment_name=name,
                cfg=config,
                **{key: options[key] for key in _PASSED_ON if key in options},
            )
        refuse_rivals(self.hooks)
        if ignored := [key for key in _IGNORED if config.get(key)]:
            warn(f"Only mmengine's own Runner reads the config's {' and '.join(ignored)}.")

    @cached_property
    def config_text(self) -> str:
        return config_text(self.cfg)

    def test(self) -> dict[str, Any]:
        self._hooks = [hook for hook in self.hooks if not isinstance(hook, TRAINING_ONLY)]
        # mmengine builds these for a hook that asks for them.
        self._train_loop, self._train_dataloader = map(self.cfg.get, ("train_cfg", "train_dataloader"))
        return super().test()

    def call_hook(self, fn_name: str, **arguments: Any) -> None:
        """The hosts' hooks report what they find with `assert`."""
        for hook in self.hooks:
            try:
                if hasattr(hook, fn_name):
                    getattr(hook, fn_name)(self, **arguments)
            except AssertionError as error:
                if not type(hook).__module__.startswith(("mmengine.", "mmdet.", "mmseg.")):
                    raise
                reason = error.args[0] if error.args and error.args[0] else "its check failed."
                raise UserError(f"{type(hook).__name__} stopped the run: {reason}") from error

    def build_logger(
        self, log_level: int | str = "INFO", log_file: str | None = None, **options: Any
    ) -> logging.Logger:
        path = Path(self.log_dir, f"{self.timestamp}.log")
        return quiet_logger(self.experiment_name, log_level=log_level, log_file=str(path), file_mode="a")

    def build_model(self, model: dict[str, Any]) -> nn.Module:
        with building("model"):
            return super().build_model(model if self.distributed else for_one_process(model))

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        """Places the model. SyncBN is ours on several processes, and plain BatchNorm on one."""
        if self.world_size > 1:
            if self.cfg.get("sync_bn"):
                model = convert_sync_batchnorm(model)
            synchronise(model)
        if self.world_size == 1 or self.device.type == "cpu":  # any other kind of SyncBN needs a GPU
            model = revert_sync_batchnorm(model)
        return to_device(model, self.device)

    def distribute(self) -> None:
        """Wraps the model in DDP, which gives every process the weights of rank 0."""
        options = dict(
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=self.cfg.get("find_unused_parameters", False),
        )
        options.update(self.cfg.get("model_wrapper_cfg") or {})
        if (kind := options.pop("type", None)) not in (None, "MMDistributedDataParallel"):
            raise UserError(
                f"model_wrapper_cfg has the custom type {kind}. Run it with mmengine's own Runner."
            )
        self.model = MMDistributedDataParallel(self.model, **options)

    def build_evaluation(self, mode: str, precision: str, compilation: str = "off") -> Evaluation:
        kind = (self.cfg.get(f"{mode}_cfg") or {}).get("type")
        if kind not in (None, "ValLoop", "TestLoop"):
            raise UserError(
                f"{mode}_cfg has the custom loop {kind}. Run this config with mmengine's own Runner."
            )
        with building(f"{mode}_dataloader or {mode}_evaluator"), muted():
            options = self.cfg[f"{mode}_dataloader"]
            workers = count_workers(options.get("num_workers", 0), 1, self.device)
            loader = self.build_dataloader(with_workers(options, workers), self.seed)
            evaluator = self.build_evaluator(self.cfg[f"{mode}_evaluator"])
        model = self.model.module if is_model_wrapper(self.model) else self.model
        varying_sizes = task_of(self.cfg).varying_sizes(training=False)
        accelerator = Accelerator(model, precision, compilation, varying_sizes, len(loader))
        one_size = not task_of(self.cfg).varying_sizes(training=True)  # a detector pads to the largest
        evaluation = Evaluation(
            mode, self.model, loader, evaluator, precision, self.call_hook, accelerator, one_size
        )
        self.visualizer.dataset_meta = evaluator.dataset_meta
        return evaluation

    def dump_config(self) -> None:
        """Beside the log. In the work folder itself it could replace the user's own file."""
        if self.rank == 0:
            Path(self.log_dir, "config.py").write_text(self.config_text, encoding="utf-8")
