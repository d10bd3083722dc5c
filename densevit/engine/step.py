"""One optimiser step, in which the host never waits for the device."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from densevit.engine.batches.order import reseed
from densevit.engine.batches.workers import Batch
from densevit.engine.hardware.device import autocast, send
from densevit.engine.optimizer import build_optimizer
from densevit.engine.running_statistics import RunningStatistics

LEAST_LOSS_SCALE = 2**-4


class TrainStep:
    """Accumulates the gradients of some batches and updates the weights, unless anything is not finite.

    Args:
        model: Already on its device, and wrapped in DDP if there are several processes.
        optim_wrapper: That part of the config.
        precision: From `choose_precision`.
    """

    def __init__(self, model: nn.Module, optim_wrapper: Mapping[str, Any], precision: str) -> None:
        self.ddp = model if isinstance(model, DistributedDataParallel) else None
        self.model: Any = self.ddp.module if self.ddp else model
        self.device = next(model.parameters()).device
        self.precision = precision
        self.optim_wrapper = build_optimizer(self.model, optim_wrapper)
        self.optimizer = self.optim_wrapper.optimizer
        self.clipping = dict(optim_wrapper.get("clip_grad") or {})
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        self.has_loss_scale = precision != "fp16"
        self.statistics = RunningStatistics(self.model)

    def __call__(self, batches: Sequence[Any]) -> dict[str, Tensor]:
        """Takes collated batches or `Batch`es. Returns losses, `grad_norm` and `skipped`, on the device."""
        values = self._attempt(batches)
        if not self.has_loss_scale:
            # The scale starts too high, and halves with each overflow. Skipping these steps would use up a
            # short run, so the first is repeated until it counts.
            start = self.scaler.get_scale()
            while values["skipped"] and self.scaler.get_scale() >= LEAST_LOSS_SCALE:
                values = self._attempt(batches)
            self.has_loss_scale = not values["skipped"]
            if not self.has_loss_scale:  # the batch was at fault
                self.scaler.update(start)
        return values

    def restore_loss_scale(self, saved: dict[str, Any]) -> None:
        if saved:
            self.scaler.load_state_dict(saved)
            self.has_loss_scale = True

    def _attempt(self, batches: Sequence[Any]) -> dict[str, Tensor]:
        before = self.statistics.read()
        values = self.accumulate(batches)
        self.scaler.unscale_(self.optimizer)
        values["grad_norm"] = self._clip()
        after = self.statistics.read()
        watched = [values["loss"][None], values["grad_norm"][None], *filter(torch.is_floating_point, after)]
        skipped = torch.cat(watched).isfinite().all().logical_not().float()
        if self.ddp:
            distributed.all_reduce(skipped, distributed.ReduceOp.MAX)
        self.statistics.write([torch.where(skipped > 0, *pair) for pair in zip(before, after, strict=True)])
        self._update(skipped)
        return values | {"skipped": skipped}

    def accumulate(self, batches: Sequence[Any]) -> dict[str, Tensor]:
        """Adds the mean gradient of the batches to the parameters', and returns their mean losses."""
        logs = []
        for number, batch in enumerate(batches, 1):
            with self.ddp.no_sync() if self.ddp and number < len(batches) else nullcontext():
                loss, values = self._forward(batch if isinstance(batch, Batch) else Batch(batch))
                self.scaler.scale(loss / len(batches)).backward()
            logs.append({name: value.detach() for name, value in values.items()})
        if len(logs) == 1:
            return logs[0]
        return {
            name: torch.stack([log[name] for log in logs if name in log]).float().mean() for name in logs[0]
        }

    def _forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if batch.seed is not None:
            reseed(batch.seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(batch.seed)
        data = self.model.data_preprocessor(send(batch.data, self.device), True)
        with autocast(self.device, self.precision):
            losses = (self.ddp or self.model)(**data, mode="loss")
        return self.model.parse_losses(losses)

    def _clip(self) -> Tensor:
        """Returns the gradients' norm before clipping."""
        parameters = [
            p for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        norm = nn.utils.get_total_norm([p.grad for p in parameters], self.clipping.get("norm_type", 2))
        if "max_norm" in self.clipping:
            nn.utils.clip_grads_with_norm_(parameters, self.clipping["max_norm"], norm)
        elif self.clipping:
            nn.utils.clip_grad_value_(parameters, self.clipping["clip_value"])
        return norm

    def _update(self, skipped: Tensor) -> None:
        if isinstance(self.optimizer, torch.optim.Adam) and self.optimizer.defaults["fused"]:
            # The kernel reads the flag, as it does for GradScaler.
            self.optimizer.found_inf = skipped  # type: ignore[attr-defined]
            self.optim_wrapper.step()
        elif not skipped:
            self.optim_wrapper.step()
        self.scaler.update()
        self.optimizer.zero_grad()
