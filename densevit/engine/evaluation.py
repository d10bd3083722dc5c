"""The loop for validation and testing."""

from typing import TYPE_CHECKING, Any

import torch
from mmengine.runner import BaseLoop

from densevit.engine.batches.step_loader import Batch
from densevit.engine.batches.workers import count_workers, opened, with_workers
from densevit.engine.hardware.device import autocast, send
from densevit.engine.logs import muted, unfiltered
from densevit.engine.progress import Pace

if TYPE_CHECKING:
    from densevit.engine.runner import Runner


class Evaluation(BaseLoop):
    """mmengine's loop and hooks, at any precision and with pinned transfers. `mode` is "val" or "test"."""

    def __init__(self, runner: "Runner", mode: str, precision: str) -> None:
        options = runner.cfg[f"{mode}_dataloader"]
        options = with_workers(options, count_workers(options.get("num_workers", 0), 1, runner.device))
        super().__init__(runner, options | {"pin_memory": runner.device.type == "cuda"})
        self.dataloader.collate_fn = _AsBatch(self.dataloader.collate_fn)
        self.mode = mode
        self.precision = precision
        self.evaluator = runner.build_evaluator(runner.cfg[f"{mode}_evaluator"])
        for metric in self.evaluator.metrics:
            if not metric.collect_dir:
                # Through the process group, on CPUs too. The default needs a shared folder.
                metric.collect_device = "gpu"
        self.evaluator.dataset_meta = getattr(self.dataloader.dataset, "metainfo", {})
        runner.visualizer.dataset_meta = self.evaluator.dataset_meta

    def run(self) -> dict[str, Any]:
        runner, mode = self.runner, self.mode
        runner.call_hook(f"before_{mode}")
        runner.call_hook(f"before_{mode}_epoch")
        runner.model.eval()
        pace = Pace(0, len(self.dataloader))
        # cuDNN would search anew for every image size.
        searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        with opened(self.dataloader) as batches:
            for index, batch in enumerate(batches):
                self._score(index, batch.data)
                pace.advance()
                if pace.is_silent_for(10):
                    pace.say(f"{mode} batch")
        torch.backends.cudnn.benchmark = searches
        # The sampler repeats a few images so that all processes get as many; this drops the repeats.
        with muted() if mode == "val" else unfiltered():  # metrics log their tables by class
            metrics = self.evaluator.evaluate(len(self.dataloader.dataset))
        runner.call_hook(f"after_{mode}_epoch", metrics=metrics)
        runner.call_hook(f"after_{mode}")
        return metrics

    @torch.no_grad()
    def _score(self, index: int, data: Any) -> None:
        runner, mode = self.runner, self.mode
        runner.call_hook(f"before_{mode}_iter", batch_idx=index, data_batch=data)
        with autocast(runner.device, self.precision):
            outputs = getattr(runner.model, f"{mode}_step")(send(data, runner.device))
        self.evaluator.process(data_samples=outputs, data_batch=data)
        runner.call_hook(f"after_{mode}_iter", batch_idx=index, data_batch=data, outputs=outputs)


class _AsBatch:
    def __init__(self, collate: Any) -> None:
        self.collate = collate

    def __call__(self, samples: list[Any]) -> Batch:
        return Batch(self.collate(samples))
