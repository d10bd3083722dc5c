"""The loop for validation and testing."""

from collections.abc import Callable
from contextlib import closing
from itertools import groupby, islice
from typing import Any

import torch
from mmengine.evaluator import Evaluator
from mmengine.runner import BaseLoop
from torch.utils.data import DataLoader

from densevit.console import Progress
from densevit.engine.acceleration.prediction import Accelerator
from densevit.engine.batches.workers import load_batches
from densevit.engine.hardware.device import autocast, send
from densevit.engine.logs import muted, unfiltered
from densevit.tasks.detection import TASK as DETECTION
from densevit.tasks.detection.tiles import has_tiles


class Evaluation(BaseLoop):
    """mmengine's loop and hooks, at any precision and with pinned transfers. `mode` is "val" or "test"."""

    def __init__(
        self,
        mode: str,
        model: torch.nn.Module,
        loader: DataLoader,
        evaluator: Evaluator,
        precision: str,
        call_hook: Callable[..., None],
        accelerator: Accelerator,
        one_size: bool = False,
    ) -> None:
        super().__init__(None, loader)
        self.mode, self.model, self.evaluator = mode, model, evaluator
        self.precision, self.call_hook, self.accelerator = precision, call_hook, accelerator
        self.one_size = one_size  # the model takes no batch of several sizes
        self.every = 1  # a run that is short of time scores only one batch in so many
        self.is_cut_short = False  # a hook may set it, on all processes at once
        self.device = next(model.parameters()).device
        evaluator.dataset_meta = getattr(loader.dataset, "metainfo", {})
        for metric in evaluator.metrics:
            if not metric.collect_dir:
                # Through the process group, on CPUs too. The default needs a shared folder.
                metric.collect_device = "gpu"

    def run(self) -> dict[str, Any]:
        mode, loader = self.mode, self.dataloader
        self.call_hook(f"before_{mode}")
        self.call_hook(f"before_{mode}_epoch")
        self.model.eval()
        # cuDNN would search anew for every image size.
        searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        chosen = list(islice(loader.batch_sampler, 0, None, self.every))
        with closing(load_batches(loader, enumerate(chosen), self.device)) as batches:
            for index, batch in enumerate(Progress(batches, f"{mode} batch", total=len(chosen))):
                self._score(index, batch.data)
                if self.is_cut_short:
                    break
        torch.backends.cudnn.benchmark = searches
        # The sampler repeats a few images so that all processes get as many; this drops the repeats.
        with muted() if mode == "val" else unfiltered():  # metrics log their tables by class
            metrics = self.evaluator.evaluate(len(loader.dataset))
        self.call_hook(f"after_{mode}_epoch", metrics=metrics)
        self.call_hook(f"after_{mode}")
        return metrics

    @torch.no_grad()
    def _score(self, index: int, data: Any) -> None:
        mode = self.mode
        self.call_hook(f"before_{mode}_iter", batch_idx=index, data_batch=data)
        outputs = []
        for part in _runs_of_one_size(data) if self.one_size else [data]:
            if has_tiles(part):  # the accelerator would try the model on whole images
                with autocast(self.device, self.precision):
                    outputs += DETECTION.step_in_tiles(getattr(self.model, "module", self.model), part)
                continue
            with self.accelerator.running(part), autocast(self.device, self.precision):
                outputs += getattr(self.model, f"{mode}_step")(send(part, self.device))
        self.evaluator.process(data_samples=outputs, data_batch=data)
        self.call_hook(f"after_{mode}_iter", batch_idx=index, data_batch=data, outputs=outputs)


def _runs_of_one_size(data: dict[str, Any]) -> list[dict[str, Any]]:
    """A batch in parts, in order. Under test-time augmentation, each field has a list for each view."""
    has_views = isinstance(data["inputs"][0], list | tuple)
    views = data["inputs"] if has_views else [data["inputs"]]
    runs = [[*run] for _, run in groupby(range(len(views[0])), lambda at: [view[at].shape for view in views])]

    def cut(field: Any, run: list[int]) -> Any:
        return [[view[at] for at in run] for view in field] if has_views else [field[at] for at in run]

    return [{key: cut(field, run) for key, field in data.items()} for run in runs] if runs[1:] else [data]
