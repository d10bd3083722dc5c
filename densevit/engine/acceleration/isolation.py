"""Runs trials in a child process, so that a crash or a hang costs one fast path and nothing else."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from mmengine.registry import DefaultScope

from densevit.console import log_to_file
from densevit.engine.acceleration import child
from densevit.engine.acceleration.child import Candidate, Job
from densevit.engine.acceleration.verdicts import Verdict
from densevit.engine.acceleration.workload import FastPath, Workload
from densevit.ops import backend

# Seconds until a trial counts as hung. Other machines of a run wait 30 minutes for this one.
START_LIMIT, KERNEL_LIMIT, COMPILE_LIMIT = 300, 240, 1500


def run_trials(work: Workload, baseline: FastPath, candidates: Sequence[Candidate]) -> Iterator[Verdict]:
    """A verdict for each candidate. After a failure, a new process takes the rest."""
    pending = list(candidates)
    while pending:
        with TemporaryDirectory(prefix="densevit") as name:
            for verdict in _in_one_process(work, baseline, pending[:], Path(name)):
                del pending[0]
                yield verdict


def _in_one_process(
    work: Workload, baseline: FastPath, candidates: list[Candidate], folder: Path
) -> Iterator[Verdict]:
    def not_tried(cause: str) -> list[Verdict]:
        return [Verdict(f"could not be tried, as {cause}", lasting=False)] * len(candidates)

    try:
        torch.save(_job(work, baseline, candidates), folder / "job.pt")
    except Exception as error:  # pickle passes on whatever an object raises
        yield from not_tried(f"the model cannot be sent to another process ({error})")
        return
    torch.cuda.empty_cache()
    log = folder / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", child.__name__, folder],
            stdin=subprocess.PIPE,  # the child ends when this closes
            stdout=output,
            stderr=output,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    try:
        for number, candidate in enumerate(candidates):
            if not _appears(folder / f"{number}.started", process, START_LIMIT):
                if number == 0:  # a card in exclusive mode, say, or a class that only a notebook knows
                    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    yield from not_tried(f"its process did not start ({last[:200]})")
                return
            limit = KERNEL_LIMIT if isinstance(candidate, str) else COMPILE_LIMIT
            if not _appears(result := folder / f"{number}.json", process, limit):
                yield _without_verdict(process.poll(), limit)
                return
            yield Verdict(**json.loads(result.read_bytes()))
    finally:
        process.kill()
        process.communicate()
        if text := log.read_text(errors="replace").strip():
            log_to_file(text)


def _job(work: Workload, baseline: FastPath, candidates: list[Candidate]) -> Job:
    scope, cudnn = DefaultScope.get_current_instance(), torch.backends.cudnn
    switches = {
        name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    }
    state = backend.selected(), scope.scope_name if scope else None, switches
    return Job(work.copy(), baseline, candidates, *state, torch.get_float32_matmul_precision())


def _appears(path: Path, process: subprocess.Popen, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not path.exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    return path.exists()


def _without_verdict(status: int | None, limit: float) -> Verdict:
    if status is None:
        return Verdict(f"did not finish in {limit:g} s")
    # SIGINT, SIGKILL and SIGTERM come from outside: a user, a scheduler, or a host that is out of memory.
    return Verdict(f"crashed with status {status}", lasting=-status not in (2, 9, 15))
