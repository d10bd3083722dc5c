"""Counts the operators that a function dispatches, and their multiply-accumulates (MACs)."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from densevit.engine.hardware.timing import Work

# Where the left factor stands among each product's arguments.
_PRODUCTS = dict.fromkeys(["mm", "bmm", "mv", "dot"], 0) | dict.fromkeys(
    ["addmm", "addbmm", "baddbmm", "addmv", "_addmm_activation"], 1
)


@dataclass
class Operations:
    """Calls and MACs by operator. Views launch no kernel, and are counted apart."""

    calls: Counter[str] = field(default_factory=Counter)
    views: Counter[str] = field(default_factory=Counter)
    macs: Counter[str] = field(default_factory=Counter)


class Observer(TorchDispatchMode):
    """Shows `observe` every operator that reaches a kernel, backward ones included."""

    def __init__(self, observe: Callable[[Any, tuple, dict, Any], None]) -> None:
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and func._can_decompose():
            with self:  # composites such as linear arrive whole where autograd is skipped
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = func(*args, **kwargs)
        self.observe(func, args, kwargs, result)
        return result


def count_operations(work: Work) -> Operations:
    """Runs `work` once, eagerly. MACs are those of products, convolutions and attention."""
    counts = Operations()

    def observe(func: Any, args: tuple, kwargs: dict, result: Any) -> None:
        if func.namespace in ("profiler", "prim"):
            return
        name = func.overloadpacket.__name__
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        (counts.views if is_view else counts.calls)[name] += 1
        if macs := _macs(name, args, result):
            counts.macs[name] += macs

    with torch.compiler.set_stance("force_eager"), Observer(observe):
        work()
    return counts


def _macs(name: str, args: tuple, result: Any) -> int:
    if (first := _PRODUCTS.get(name.removesuffix("_"))) is not None:
        left, right = args[first : first + 2]
        return left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
    if name == "convolution":
        return (args[0] if args[6] else result).numel() * args[1].shape[1:].numel()
    if name == "convolution_backward":  # torch's own formula overcounts grouped convolutions
        gradient, source, weight, transposed, wanted = *args[:3], args[7], args[10]
        return (source if transposed else gradient).numel() * weight.shape[1:].numel() * sum(wanted[:2])
    if name.startswith("_scaled_dot_product_"):
        backward = name.endswith("_backward")
        query, key, value = args[backward : backward + 3]
        pairs = query.shape[:-1].numel() * key.shape[-2]
        # Scores that the backward pass recomputes are left out, so that fused and plain attention agree.
        return pairs * (query.shape[-1] + value.shape[-1]) * (1 + backward)
    if name == "_native_multi_head_attention":  # nn.MultiheadAttention's inference path
        query, key = args[:2]
        return 2 * (query.numel() * (query.shape[-1] + key.shape[-2]) + key.numel() * key.shape[-1])
    return 0
