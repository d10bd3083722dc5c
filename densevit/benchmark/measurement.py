"""Takes every figure for the sides of a comparison."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from densevit.benchmark.memory import held_by, held_by_graphs, peak_memory, recorded_peak, saved_activations
from densevit.benchmark.operations import Work, count_operations
from densevit.benchmark.profiling import record, top_kernels
from densevit.benchmark.setting import Setting
from densevit.benchmark.synchronisations import count_synchronisations
from densevit.engine.hardware.timing import time_alternately, time_once
from densevit.ops import backend

Figures = dict[str, Any]

COUNTS = ("macs", "operations", "synchronisations", "saved_activations")
WARMUP_CALLS = 3  # compilation, cuDNN's tuning and graph capture end within them


@dataclass
class Side:
    """One party's work. The model's and the optimiser's tensors count as peak but not working memory."""

    work: Work
    model: nn.Module | None = None
    optimizer: torch.optim.Optimizer | None = None
    forward: Work | None = None  # given where saved activations are wanted
    compiled: bool = False
    trial_seconds: float = 0.0
    path: str = ""  # what the trials chose

    def resident(self) -> list[Tensor]:
        weights = [] if self.model is None else [*self.model.parameters(), *self.model.buffers()]
        state = tree_leaves(list(self.optimizer.state.values())) if self.optimizer else []
        return weights + [value for value in state if isinstance(value, Tensor)]


def measure(
    sides: Mapping[str, Side], setting: Setting, counts: Collection[str] = COUNTS
) -> dict[str, Figures]:
    """Warms up, profiles, times the sides in turn, and counts. Sizes are in bytes and times in seconds."""
    figures = {name: _inspect(side, setting) for name, side in sides.items()}
    works = {name: side.work for name, side in sides.items()}
    for name, timing in time_alternately(works, setting.device, setting.timed_calls, warmup=0).items():
        figures[name]["time"] = asdict(timing)
        if sides[name].compiled:
            compiling = max(figures[name]["warmup"] - WARMUP_CALLS * timing.median, 0.0)
            figures[name]["compile_time"] = sides[name].trial_seconds + compiling
        figures[name] |= _count(sides[name], setting, counts)
    return figures


def timed(
    work: Work, device: torch.device | str = "cpu", repeats: int = 1, warmup: int = 0, parts: int = 1
) -> Figures:
    """Only the time, for each of the work's `parts`."""
    timing = time_alternately({"work": work}, device, repeats, warmup)["work"]
    return {"time": {key: value / parts for key, value in asdict(timing).items()} | {"repeats": repeats}}


def _inspect(side: Side, setting: Setting) -> Figures:
    """Eager code on a CPU is slow and tunes nothing, so there the profiled call is the only warm-up."""
    calls = WARMUP_CALLS if setting.on_gpu or side.compiled else 0
    graphs = held_by_graphs if setting.on_gpu and side.compiled else int
    others = graphs()
    warmup = sum(time_once(side.work, setting.device) for _ in range(calls))
    events = record(side.work, setting.on_gpu)
    peak = peak_memory(side.work, setting.device) if setting.on_gpu else recorded_peak(events)
    peak += graphs() - others
    figures = {
        "warmup": warmup,
        "path": side.path,
        "peak_memory": peak + held_by(side.resident()),
        "working_memory": peak,
        "top_kernels": top_kernels(events, setting.on_gpu),
    }
    if side.model is not None:
        figures["parameters"] = sum(parameter.numel() for parameter in side.model.parameters())
    return figures


def _count(side: Side, setting: Setting, counts: Collection[str]) -> Figures:
    """Counts the eager torch path, since Triton's kernels and compiled code hide their work."""
    figures: Figures = {}
    with backend.using("plain" if setting.backend == "plain" else "torch"):
        if "macs" in counts or "operations" in counts:
            found = count_operations(side.work)
            figures |= {"macs": found.macs.total(), "operations": found.calls.total()}
            figures["macs_by_operator"] = dict(found.macs.most_common())
        if "synchronisations" in counts:
            waits = count_synchronisations(side.work, setting.device)
            figures |= {
                "synchronisations": waits.total(),
                "synchronisations_by_line": dict(waits.most_common()),
            }
        if "saved_activations" in counts and side.forward is not None:
            with torch.compiler.set_stance("force_eager"):
                figures["saved_activations"] = saved_activations(side.forward, side.resident())
    return figures
