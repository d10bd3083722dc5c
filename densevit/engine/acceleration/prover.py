"""Finds the fast paths for a workload: from kept verdicts, and otherwise by trials."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import mmcv
import torch
from mmengine.dist import all_gather_object, get_world_size
from mmengine.model.utils import _BatchNormXd

from densevit import __version__
from densevit.console import say
from densevit.engine.acceleration.child import Candidate
from densevit.engine.acceleration.isolation import run_trials
from densevit.engine.acceleration.measuring import measure
from densevit.engine.acceleration.verdicts import OUT_OF_MEMORY, Verdict, kept_verdicts, worst
from densevit.engine.acceleration.workload import FastPath, Workload
from densevit.engine.session import random_state_kept
from densevit.errors import UserError, unknown_name
from densevit.layers.sync_batch_norm import SyncBatchNorm
from densevit.ops import backend

COMPILATIONS = ("auto", "off", "blocks", "graphs")
# Until a trial has measured them: the share of the time that compiling saves, and the seconds that it takes.
EXPECTED_SAVING, EXPECTED_SETUP = 0.4, 400


class Prover:
    """With `together`, every process of the run makes the same calls, and gets the same answers."""

    def __init__(self, work: Workload, together: bool = False) -> None:
        self.work, self.together = work, together and get_world_size() > 1
        self.rejected: dict[str, str] = {}

    def eager(self, short_of_memory: bool = False) -> Verdict:
        """The cost of torch's own kernels. These need no trial, so they run in this process, on a copy."""
        path = FastPath(short_of_memory=short_of_memory)
        return self._verdicts([path], lambda _: [self._measure(path)])[0]

    def choose(
        self, compilation: str, passes: float, baseline: FastPath, memory: float = torch.inf
    ) -> FastPath:
        """Adds to `baseline` the kernels that win, and compilation if that many passes repay it."""
        eager = self.eager(baseline.short_of_memory)
        baseline = replace(baseline, kernels=self.kernels(eager.operations, baseline.short_of_memory))
        if compilation != "auto":
            return replace(baseline, compilation=compilation)
        return self.compiled(baseline, baseline, passes, eager.seconds, memory) or baseline

    def kernels(self, operations: Sequence[str], short_of_memory: bool) -> tuple[str, ...]:
        if backend.selected() != "auto" or not find_spec("triton"):
            return ()
        verdicts = self._tried(operations, FastPath(short_of_memory=short_of_memory))
        return tuple(name for name, verdict in zip(operations, verdicts, strict=True) if not verdict.failure)

    def may_repay(self, passes: float, seconds: float) -> bool:
        """Whether a run of that many eager passes is worth a first trial of compilation."""
        return passes * seconds * EXPECTED_SAVING >= EXPECTED_SETUP

    def compiled(
        self, baseline: FastPath, start: FastPath, passes: float, seconds: float, memory: float = torch.inf
    ) -> FastPath | None:
        """The first compiled form of `start` that agrees, fits in `memory` and repays its compilation."""
        # A trial has one process, so it cannot prove graphs that hold collectives.
        replays = not (self.work.varying_sizes or self.together) and self.work.device.type == "cuda"
        candidates = [replace(start, compilation=name) for name in ["graphs"] * replays + ["blocks"]]
        if start.kernels:  # one that runs eagerly may still fail under the compiler
            candidates.append(replace(start, compilation="blocks", kernels=()))
        for path in candidates:
            if not (self._is_known(path) or self.may_repay(passes, seconds)):
                self.rejected.setdefault("compilation", "the run is too short to repay it")
                return None
            (verdict,) = self._tried([path], baseline)
            if verdict == OUT_OF_MEMORY or verdict.memory > memory:
                self.rejected[_label(path)] = "needs too much memory"
            elif not verdict.failure and passes * verdict.saving > verdict.setup_seconds:
                return path
            elif not verdict.failure:
                self.rejected[_label(path)] = "the run is too short to repay it"
            elif verdict.lasting:
                continue
            if path.compilation == "blocks":
                break
        return None

    def describe(self, path: FastPath) -> str:
        """One line on what is in use."""
        kernels = ["all Triton kernels, untried"] if backend.selected() == "triton" else []
        kernels += [f"Triton kernels for {', '.join(path.kernels)}"] if path.kernels else []
        compiled = [] if path.compilation == "off" else [_label(path)]
        used = [*compiled, *kernels, *["recomputed activations"] * path.short_of_memory] or ["eager torch"]
        reasons: dict[str, list[str]] = {}
        for name, reason in self.rejected.items():
            if name not in used:
                reasons.setdefault(reason, []).append(name)
        left = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in reasons.items())
        work = "Training" if self.work.training else "Prediction"
        return f"{work} runs with {' and '.join(used)}." + (f" Not used: {left}." if left else "")

    def _tried(self, candidates: Sequence[Candidate], baseline: FastPath) -> list[Verdict]:
        def trials(missing: list[Candidate]) -> Iterable[Verdict]:
            names = ", ".join(map(_label, missing))
            say(f"Trying {names} on this card. The verdict is kept, and --eager skips this.")
            return run_trials(self.work, baseline, missing)

        verdicts = self._verdicts(candidates, trials)
        for candidate, verdict in zip(candidates, verdicts, strict=True):
            if verdict.failure:
                self.rejected[_label(candidate)] = verdict.failure
        return verdicts

    def _verdicts(
        self, candidates: Sequence[Candidate], find: Callable[[list[Candidate]], Iterable[Verdict]]
    ) -> list[Verdict]:
        with self._kept() as kept:
            if missing := [candidate for candidate in candidates if str(candidate) not in kept]:
                kept.update(zip(map(str, missing), find(missing), strict=True))
            own = [kept[str(candidate)] for candidate in candidates]
        return [worst(each) for each in zip(*all_gather_object(own), strict=True)] if self.together else own

    def _is_known(self, candidate: Candidate) -> bool:
        with self._kept() as kept:
            known = str(candidate) in kept
        return all(all_gather_object(known)) if self.together else known

    def _kept(self) -> AbstractContextManager[dict[str, Verdict]]:
        work = self.work
        frozen = [not parameter.requires_grad for parameter in work.model.parameters()]
        switches = backend.selected(), torch.backends.cudnn.deterministic, work.varying_sizes
        return kept_verdicts(
            card_of(work.device), work.title, f"{work.model}{frozen}{switches}{work.settings}"
        )

    def _measure(self, path: FastPath) -> Verdict:
        operations: dict[str, None] = {}
        work = self.work.copy()
        for module in work.model.modules():
            if isinstance(module, SyncBatchNorm):  # the other processes may be reading a kept verdict
                module.__class__ = _BatchNormXd
        listening = backend.listening(lambda operation, _: operations.setdefault(operation.__name__))
        try:
            with random_state_kept(), path.active(), listening:
                return replace(measure(work, 1, 2), operations=sorted(operations))
        except torch.OutOfMemoryError:
            return OUT_OF_MEMORY


def check_compilation(name: str, varying_sizes: bool) -> None:
    if name not in COMPILATIONS:
        raise unknown_name("compilation", name, COMPILATIONS)
    if name == "graphs" and varying_sizes:
        raise UserError("CUDA graphs need inputs of one size, and this model's vary. Use --compile blocks.")


def has_trials(device: torch.device, compilation: str) -> bool:
    """A CPU has no kernels or graphs, and has its own tuned paths, which compiled code would lose."""
    return device.type == "cuda" and (compilation == "auto" or backend.selected() == "auto")


@cache
def card_of(device: torch.device) -> dict[str, str]:
    """All that a verdict depends on, beside the work."""
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    package = Path(__file__).parents[2]
    sources = [path for part in ("ops", "engine/acceleration") for path in (package / part).rglob("*.py")]
    return {
        "name": f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" if card else "CPU",
        "torch": f"{torch.__version__}",
        "triton": import_module("triton").__version__ if find_spec("triton") else "absent",
        "libraries": f"CUDA {torch.version.cuda}, mmcv {mmcv.__version__}",
        "compiler": str(shutil.which(os.environ.get("CC", "gcc"))),  # Triton builds its launchers with it
        "densevit": __version__ + sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest(),
    }


def _label(candidate: Candidate) -> str:
    return candidate if isinstance(candidate, str) else str(FastPath(compilation=candidate.compilation))
