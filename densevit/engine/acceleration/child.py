"""The process in which trials run: `python -m densevit.engine.acceleration.child FOLDER`.

It marks the start of each trial, and then its verdict, by a file in the folder.
"""

import json
import os
import sys
import threading
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from mmengine.registry import DefaultScope
from torch import distributed

from densevit.engine.acceleration.compiled_trial import try_compiled
from densevit.engine.acceleration.kernel_trial import try_kernel
from densevit.engine.acceleration.verdicts import OUT_OF_MEMORY, Verdict
from densevit.engine.acceleration.workload import FastPath, Workload
from densevit.errors import first_line
from densevit.layers.sync_batch_norm import SyncBatchNorm
from densevit.ops import backend

Candidate = str | FastPath  # an operation's name stands for its kernel


@dataclass
class Job:
    """Trials, and the state of the process that asks for them."""

    work: Workload
    baseline: FastPath
    candidates: list[Candidate]
    backend: str
    scope: str | None
    cudnn: dict[str, bool]
    matmul_precision: str


def main(folder: Path) -> None:
    job = torch.load(folder / "job.pt", weights_only=False)  # written by our parent, in a private folder
    work = job.work
    if work.device.type == "cuda":
        torch.cuda.set_device(work.device)
    backend.select(job.backend)
    torch.set_float32_matmul_precision(job.matmul_precision)
    _synchronise_alone(work)
    with DefaultScope.overwrite_default_scope(job.scope), torch.backends.cudnn.flags(**job.cudnn):
        for number, candidate in enumerate(job.candidates):
            (folder / f"{number}.started").touch()
            verdict = _try(work, job.baseline, candidate)
            (folder / "partial").write_text(json.dumps(asdict(verdict)))
            (folder / "partial").rename(folder / f"{number}.json")
            if verdict.failure and not verdict.seconds:
                return  # it may have damaged this process's memory


def _try(work: Workload, baseline: FastPath, candidate: Candidate) -> Verdict:
    try:
        if isinstance(candidate, str):
            return try_kernel(work, baseline, candidate)
        return try_compiled(work, baseline, candidate)
    except torch.OutOfMemoryError:
        return OUT_OF_MEMORY
    except Exception as error:  # a compiler or a driver can raise anything
        traceback.print_exc()
        return Verdict(f"fails with {type(error).__name__}: {first_line(error)[:200]}")


def _synchronise_alone(work: Workload) -> None:
    """Synchronised norms keep their collectives, in a group of one."""
    if norms := [module for module in work.model.modules() if isinstance(module, SyncBatchNorm)]:
        kind = "nccl" if work.device.type == "cuda" else "gloo"
        distributed.init_process_group(kind, store=distributed.HashStore(), rank=0, world_size=1)
        for norm in norms:
            norm.group_name, norm.group_size = distributed.group.WORLD.group_name, 1  # type: ignore[union-attr]


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    main(Path(sys.argv[1]))
    os._exit(0)  # after a fault on the card, an orderly exit can hang
