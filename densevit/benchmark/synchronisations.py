"""Counts the times that the host waits for the device.

CUDA reports them. On a CPU we count the calls that would wait: reading values, operators whose output size
depends on values, and copies to the device without `non_blocking`. Every tensor stands for a device tensor,
except those from `.cpu()`, from NumPy, or from a factory that was given no device. Its `is_cpu` is false
meanwhile, so that our operations take the path that they would take on a GPU.
"""

import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from densevit.benchmark import operations
from densevit.benchmark.operations import Observer, Work

_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "nms"}
_WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_TORCH = Path(torch.__file__).parent


def count_synchronisations(work: Work, device: torch.device | str = "cpu") -> Counter[str]:
    """Runs `work` once, eagerly. The keys name the lines that wait."""
    with torch.compiler.set_stance("force_eager"):
        if torch.device(device).type == "cuda":
            return _reported_by_cuda(work)
        simulation = _Simulation()
        # A class attribute, because torch function modes do not reach code that the backward pass repeats.
        is_cpu = property(lambda tensor: tensor in simulation.host)
        with simulation, Observer(simulation.observe), patch.object(Tensor, "is_cpu", is_cpu):
            work()
        return simulation.waits


def _reported_by_cuda(work: Work) -> Counter[str]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    waits = (warning for warning in caught if "called a synchronizing" in str(warning.message))
    return Counter(f"{Path(wait.filename).name}:{wait.lineno}" for wait in waits)


class _Simulation(TorchFunctionMode):
    """Follows which tensors would be on the host."""

    def __init__(self) -> None:
        super().__init__()
        self.waits: Counter[str] = Counter()
        self.host = WeakIdKeyDictionary()
        self.in_call = self.muted = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        leaves = tree_leaves((args, kwargs))
        from_host = all(leaf in self.host for leaf in leaves if isinstance(leaf, Tensor))
        to_host = _lands_on_host(name, leaves, from_host)
        moves = name in ("cpu", "to") and from_host != to_host
        if self._waits_in_python(name, args, kwargs, from_host, to_host):
            self.wait(name)
        # one_hot checks its values only on a CPU.
        self.in_call, self.muted = True, from_host or name == "one_hot"
        try:
            result = func(*args, **kwargs)
        finally:
            self.in_call = self.muted = False
        if moves:
            result = result.view_as(result)  # on a CPU, a move returns its input
        if to_host:
            self.host.update((leaf, True) for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result

    def _waits_in_python(self, name: str, args: tuple, kwargs: dict, from_host: bool, to_host: bool) -> bool:
        blocking = not kwargs.get("non_blocking")
        if name == "tolist" or (name == "numpy" and kwargs.get("force")):  # unforced, it needs a host tensor
            return not from_host
        if name in ("cpu", "to", "tensor", "as_tensor"):
            return blocking and from_host != to_host
        if name == "new_tensor":
            return not to_host and (not isinstance(args[1], Tensor) or args[1] in self.host)
        if name == "copy_" and isinstance(args[1], Tensor):
            return blocking and (args[0] in self.host) != (args[1] in self.host)
        if name in ("__getitem__", "__setitem__") and args[0] not in self.host:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return any(isinstance(i, list) or (isinstance(i, Tensor) and i in self.host) for i in indices)
        return False

    def observe(self, func: Any, args: tuple, kwargs: dict, result: Any) -> None:
        name = func.overloadpacket.__name__
        if name == "lift_fresh" and not self.in_call:  # torch.from_numpy
            self.host[result] = True
        elif not self.muted and _waits_in_operator(name, args, kwargs):
            self.wait(name)

    def wait(self, name: str) -> None:
        frame = sys._getframe()
        while frame.f_back:
            path = Path(frame.f_code.co_filename)
            if path.is_relative_to(_TORCH / "optim"):  # step counts are kept on the host
                return
            if not path.is_relative_to(_TORCH) and str(path) not in (__file__, operations.__file__):
                break
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {name}"] += 1


def _lands_on_host(name: str, leaves: list, from_host: bool) -> bool:
    """A literal "cpu" means the host; a `torch.device` was taken from a tensor or a model."""
    if name == "cpu" or any(isinstance(leaf, str) and leaf == "cpu" for leaf in leaves):
        return True
    return from_host and not any(isinstance(leaf, torch.device) for leaf in leaves)


def _waits_in_operator(name: str, args: tuple, kwargs: dict) -> bool:
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        indices = [index for index in args[1] if index is not None]
        masked = any(index.dtype == torch.bool for index in indices)
        is_fill = name != "index" and len(indices) == 1 and args[2].ndim == 0  # runs as masked_fill
        return masked and not is_fill
    return name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)
