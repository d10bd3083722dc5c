"""Runs commands in real processes, forked from one that has done the slow imports."""

import gc
import multiprocessing
import os
import signal
import socket
import time
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from torch.nn.parallel import DistributedDataParallel

from densevit import cli
from densevit.engine.training.history import History

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "densevit.engine.runs", "torch._dynamo"]
    + [
        f"{host}.{part}"
        for host in ("mmseg", "mmdet")
        for part in ("models", "datasets", "evaluation", "engine")
    ]
)
PATIENCE = 300


@HOOKS.register_module()
class Mishap(Hook):
    """Sends a signal to its own process group, or poisons one gradient, at one step of one rank."""

    def __init__(self, step, what, rank=0, during="train"):
        self.step, self.what, self.rank, self.during = step, what, rank, during

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if self.what == "nan" and (runner.iter + 1, runner.rank) == (self.step, self.rank):
            data_batch["inputs"][0] = data_batch["inputs"][0] * torch.nan
        elif self.during == "train":
            self._signal(runner, runner.iter + 1)

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if self.during == "val":
            self._signal(runner, runner.iter)

    def _signal(self, runner, step):
        if self.what != "nan" and (step, runner.rank) == (self.step, self.rank):
            assert os.getpgrp() == os.getpid(), "only for a process from `started`"
            os.killpg(0, getattr(signal, self.what))


@HOOKS.register_module()
class Spoiler(Hook):
    """Before a step of one rank, cuts off every image of a folder, or kills that rank's loader's workers."""

    def __init__(self, step, images=None, during="train", rank=0):
        self.step, self.images, self.during, self.rank = step, images, during, rank

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if self.during == "train":
            self._spoil(runner, runner.iter + 1)

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if self.during == "val":
            self._spoil(runner, runner.iter)

    def _spoil(self, runner, step):
        if (step, runner.rank) != (self.step, self.rank):
            return
        for path in Path(self.images).iterdir() if self.images else ():
            path.write_bytes(path.read_bytes()[:50])
        for worker in () if self.images else multiprocessing.active_children():
            worker.kill()
            wait([worker.sentinel])


def with_hook(config, folder, **hook):
    """A config file that adds a hook, by default a Mishap."""
    path = folder / "hooked.py"
    path.write_text(f"_base_ = {str(config)!r}\ncustom_hooks = [{dict(type='Mishap') | hook!r}]\n")
    return path


@contextmanager
def started(arguments, *environments):
    """One process for each environment. None outlives the block."""
    processes = [
        CONTEXT.Process(target=_main, args=(arguments, dict(os.environ, **extra)))
        for extra in environments or [{}]
    ]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            kill(process)


def run(arguments, *environments):
    """The exit codes."""
    with started(arguments, *environments) as processes:
        for process in processes:
            process.join(PATIENCE)
        return [process.exitcode for process in processes]


def kill(process):
    """With its loader's workers."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks():
    """The environments that torchrun gives."""
    shared = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    return [dict(shared, RANK=rank, LOCAL_RANK=rank) for rank in "01"]


def economise():
    """For a forked process. Collections pass over what it inherits, and runs draw no curves."""
    gc.freeze()
    History.draw = lambda self, folder: None


def _main(arguments, environment):
    economise()
    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    cli.main(arguments)
    # It would keep the process group's threads running, and they can abort a real process as it ends.
    assert not any(issubclass(type(each), DistributedDataParallel) for each in gc.get_objects())
