"""Runs a command's work so that the process is afterwards as it was before."""

import multiprocessing
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch
from mmengine.logging import MMLogger
from mmengine.utils import ManagerMixin

from densevit.engine.logs import quiet_logger, warnings_logged
from densevit.turns import in_turn


@contextmanager
def session() -> Iterator[None]:
    """With a quiet console. Puts back what a run sets: seeds, torch's switches and mmengine's registers."""
    cudnn = torch.backends.cudnn
    with in_turn(), random_state_kept(), torch.enable_grad(), warnings_logged(), ExitStack() as undo:
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        undo.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(True), force=True)
        for switch in ("benchmark", "deterministic"):
            undo.callback(setattr, cudnn, switch, getattr(cudnn, switch))
        undo.callback(
            _forget_instances, {name for kind in _kinds(ManagerMixin) for name in kind._instance_dict}
        )
        np.random.seed()  # mmengine draws a run's seed from this, and would draw the same one for each run
        quiet_logger("densevit")
        yield


@contextmanager
def random_state_kept() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


def _kinds(base: type[ManagerMixin]) -> list[type[ManagerMixin]]:
    return [base, *(kind for child in base.__subclasses__() for kind in _kinds(child))]


def _forget_instances(kept: set[str]) -> None:
    """mmengine holds every logger, scope, message hub and visualizer for ever, and the newest is current."""
    for kind in _kinds(ManagerMixin):
        for name in kind._instance_dict.keys() - kept:
            instance = kind._instance_dict.pop(name)
            for handler in instance.handlers if isinstance(instance, MMLogger) else ():
                handler.close()
