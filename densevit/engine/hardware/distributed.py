"""Joins the processes that torchrun, Slurm or MPI started: over NCCL on GPUs, over gloo on CPUs."""

import gc
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
from mmengine import Config
from torch import distributed

from densevit.engine.hardware.device import choose_device
from densevit.errors import UserError

# Each launcher's names for the rank, the number of processes and the rank on this machine.
VARIABLES = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


def find_launcher() -> str:
    # SLURM_NTASKS will not do: a batch script has it too, and is one process.
    counts = {"pytorch": "WORLD_SIZE", "slurm": "SLURM_STEP_NUM_TASKS", "mpi": "OMPI_COMM_WORLD_SIZE"}
    return next((name for name, count in counts.items() if int(os.environ.get(count, 1)) > 1), "none")


@contextmanager
def process_group(config: Config, device_name: str) -> Iterator[torch.device]:
    """Yields this process's device. Reads the config's `launcher` and `env_cfg.dist_cfg`."""
    device, launcher = choose_device(device_name), config.get("launcher") or find_launcher()
    options = (config.get("env_cfg") or {}).get("dist_cfg", {})
    if launcher == "none" or distributed.is_initialized():
        yield device
        return
    os.environ.update(rendezvous(launcher, options.get("port")))
    if device.type == "cuda":
        # A scheduler may show each process only its own GPU.
        device = choose_device(f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}")
    backend = options.get("backend", "nccl") if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(seconds=options.get("timeout", 1800)))
    with _one_message(distributed.group.WORLD.get_group_store()):  # type: ignore[union-attr]
        yield device
    # A wrapped model is in a cycle, and holds the group. Threads of it that outlive Python abort the process.
    gc.collect()
    distributed.destroy_process_group()  # not after an error: it would wait for the other processes


@contextmanager
def _one_message(store: distributed.Store) -> Iterator[None]:
    """When one process stops with a message, the others do not bury it under their broken connections."""
    try:
        yield
    except UserError:
        with suppress(distributed.DistError):
            store.set("densevit_stopped", "")
        raise
    except RuntimeError as error:
        has_stopped = True
        with suppress(distributed.DistError):  # the store ends with rank 0
            has_stopped = store.check(["densevit_stopped"])
        if not has_stopped:
            raise
        raise UserError("Another process of this run has stopped. Its own output says why.") from error


def rendezvous(launcher: str, port: int | None = None) -> dict[str, str]:
    """The environment that torch.distributed expects, from the launcher's."""
    environment = os.environ
    if missing := [name for name in VARIABLES[launcher] if name not in environment]:
        raise UserError(
            f"--launcher {launcher} needs {missing[0]} in the environment. "
            "Start the command with torchrun, srun or mpirun, or drop the flag."
        )
    found = {
        ours: environment[name] for ours, name in zip(VARIABLES["pytorch"], VARIABLES[launcher], strict=True)
    }
    if "MASTER_ADDR" not in environment:
        if launcher != "slurm":
            raise UserError("Set MASTER_ADDR to the name of the machine that runs rank 0.")
        nodes = environment.get("SLURM_STEP_NODELIST") or environment["SLURM_NODELIST"]
        found["MASTER_ADDR"] = subprocess.check_output(
            ["scontrol", "show", "hostnames", nodes], text=True
        ).split()[0]
    own_port = 20000 + int(environment.get("SLURM_JOB_ID", 9500)) % 10000  # jobs may share a machine
    return found | {"MASTER_PORT": str(port or environment.get("MASTER_PORT", own_port))}


def cores_per_process() -> int:
    """This process's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if "SLURM_CPUS_PER_TASK" in os.environ:
        cores = min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
