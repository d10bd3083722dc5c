"""Training and testing, from a config that has a `work_dir` to the files left there."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.model import BaseTTAModel

from densevit.adapt.channels import check_channels
from densevit.adapt.checks import check_config
from densevit.adapt.data_report import report_data
from densevit.checkpoints.format import check_classes, plain
from densevit.checkpoints.reading import Source
from densevit.checkpoints.statements import stored_config
from densevit.configure.parts import require_parts
from densevit.configure.splits import drop_unread_masks
from densevit.console import log_to_file, say, table
from densevit.engine.hardware.distributed import process_group
from densevit.engine.hardware.precision import precision_for
from densevit.engine.reporting import Reporter
from densevit.engine.runner import Runner
from densevit.engine.session import session
from densevit.engine.training.history import scalars
from densevit.engine.training.pacing import Budget, keep_schedule
from densevit.engine.training.resuming import Resumption
from densevit.engine.training.trainer import Trainer
from densevit.engine.work_folder import WorkFolder
from densevit.errors import UserError
from densevit.files import write_json
from densevit.tasks import task_of
from densevit.trained import load_trained


def train(
    config: Config,
    device: str = "auto",
    precision: str = "auto",
    compilation: str = "auto",
    *,
    budget: Budget | None = None,
    report: bool = False,
) -> Path:
    """Returns the last checkpoint. `report` adds the files of `check`, and those of `test` for best.pth."""
    require_parts(config, "model", "train_dataloader", "train_cfg", "optim_wrapper")
    task_of(config).mend(config)
    with _session(config, device) as chosen:
        if report and is_main_process():
            report_data(config, Path(config.work_dir, "check"), is_told=not config.get("resume"))
        splits = ["train", "val"] if config.get("val_dataloader") else ["train"]
        notes = check_config(config, splits)
        with WorkFolder(config.work_dir).claimed() if is_main_process() else nullcontext():
            barrier()
            resumed = Resumption.find(config)
            if len(set(all_gather_object(resumed.step if resumed else 0))) > 1:
                raise UserError(
                    "The processes found different checkpoints. Use a folder that all machines share."
                )
            if resumed:
                keep_schedule(
                    config, stored_config(resumed.checkpoint) or {}, budget.minutes if budget else None
                )
            else:  # the config may be that of an earlier, timed run
                config.pop("time_limit", None)
            trainer = Trainer(config, chosen, precision, compilation, resumed, budget)
            for note in notes:
                (log_to_file if report else say)(note)  # the check has just shown them
            with closing(trainer.visualizer):
                trainer.train(report)
        last = trainer.last_checkpoint
        del trainer  # so that the process group can end
        say(f"Finished. The last checkpoint is {last}")
        return last


def test(
    config: Config, weights: Source, device: str = "auto", precision: str = "auto", compilation: str = "auto"
) -> dict[str, Any]:
    """Returns the metrics, and writes metrics.json and report.html. A metric that has no value is None."""
    require_parts(config, "model", "test_dataloader", "test_evaluator")
    with _session(config, device) as chosen, ExitStack() as at_the_end:
        trained = load_trained(config, weights)
        drop_unread_masks(trained.config)
        notes = check_config(trained.config, ["test"])
        runner = Runner(trained.config, chosen, model=trained.model)
        at_the_end.callback(runner.visualizer.close)
        for note in notes:
            say(note)
        model = runner.model.module if isinstance(runner.model, BaseTTAModel) else runner.model
        precision = precision_for(model, config, precision, chosen, training=False)
        runner._test_loop = loop = runner.build_evaluation("test", precision, compilation)
        check_classes(trained.meta, weights, loop.evaluator.dataset_meta.get("classes"))
        reporter = Reporter(trained, str(weights), loop)
        metrics = {
            name: None if isinstance(value, float) and not isfinite(value) else value
            for name, value in plain(runner.test()).items()
        }
        reporter.check_order()
        if teacher := trained.meta.get("distilled_from"):
            metrics["distilled_from"] = str(teacher)
            say(f"These weights were distilled from {teacher}")
        path, report = Path(config.work_dir, "metrics.json"), Path(config.work_dir, "report.html")
        if is_main_process():
            write_json(path, metrics)
        scores = [(name, f"{score:.4g}") for name, score in scalars(metrics).items()]
        say("\n" + table([("metric", "score"), *scores], numeric=True))
        reporter.write(scalars(metrics), report)
        say(f"Scored {reporter.data}. Wrote {path}, and the mistakes to {report}")
        return metrics


@contextmanager
def _session(config: Config, device: str) -> Iterator[torch.device]:
    """Joins the other processes, and rewords the failures that users can mend."""
    with process_group(config, device) as chosen, session():
        try:
            yield chosen
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Lower train_dataloader.batch_size, which keeps the total batch, "
                "or set model.backbone.with_cp=True. If the log shows larger passes than batch_size, give "
                "their number in optim_wrapper.accumulative_counts, with schedule_unit=step."
            ) from error
        except SystemExit as stop:  # the loop has saved; SIGTERM goes on to end the process, as it asked
            if stop.code == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            raise
        except RuntimeError:
            check_channels(config)
            raise
