"""Compiles a model's repeated blocks and its heads, in place. Checkpoint keys do not change.

Blocks of one shape share their compiled code, so this takes a fraction of the time that the whole model
would. A block is a module made of `Residual`s. Any other module takes part by naming its tensor-in,
tensor-out methods in a class attribute, `compiled_methods`. If their inputs' sizes vary even where the
images' do not, as with the number of objects, it also sets `sizes_vary`.
"""

from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch._dynamo.exc import ShortenTraceback

from densevit.console import warn
from densevit.errors import first_line
from densevit.layers.residual import Residual

# All stages share one `forward`, so torch's limit of 8 versions is too low. Past this one, a new size runs
# eagerly.
VERSIONS_PER_METHOD = 48

failed: set[Callable] = set()  # the methods that run eagerly after all


def compile_model(
    model: nn.Module, varying_sizes: bool, training: bool = True, backend: str | Callable = "inductor"
) -> bool:
    """Compiles either the calls of training or those of prediction. Returns whether it could.

    Validation within a training run therefore stays eager: its image sizes differ from the crop's.
    With `varying_sizes`, sizes are symbolic from the first call on, and one version serves all images.
    """
    device = next(model.parameters()).device
    if not can_compile(device.type, backend):
        return False
    for unit in model.modules():
        if isinstance(unit, Residual) and unit.drop_path:
            # Each block has its own rate, and as a number that would be compiled into its own version.
            unit.drop_path = torch.as_tensor(unit.drop_path, device=device)
    options = inductor_options(device, varying_sizes) if backend == "inductor" else None
    for module, name in compiled_parts(model):
        dynamic = varying_sizes or getattr(module, "sizes_vary", False)
        compile_method(module, name, training, dynamic=dynamic, backend=backend, options=options)
    return True


def inductor_options(device: torch.device, varying_sizes: bool) -> dict[str, Any]:
    # With torch's own random numbers, compiled code drops what eager code drops, so the two can be compared.
    options = {"fallback_random": True}
    if device.type == "cpu":  # where Inductor fails when it picks layouts for symbolic sizes
        return options | {"layout_optimization": not varying_sizes}
    return options | {
        # Otherwise a convolution's gradient fixes the image's size, so that each size is compiled anew, and
        # beside depthwise convolutions channels-last maps are copied to NCHW and back.
        "force_layout_optimization": True,
        # A norm's gradient reads several small vectors. By default that gets its terms stored in float32.
        "realize_reads_threshold": 8,
        "realize_acc_reads_threshold": 12,
        "realize_opcount_threshold": 60,
    }


def compiled_parts(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each block and marked method, bar those inside a `forward` that is itself compiled."""
    names = getattr(module, "compiled_methods", ("forward",) if _is_block(module) else ())
    yield from ((module, name) for name in names)
    if "forward" not in names:
        for child in module.children():
            yield from compiled_parts(child)


def _is_block(module: nn.Module) -> bool:
    """A stage may hold a `Residual` too, but has others further down."""
    units = {part for part in module.modules() if isinstance(part, Residual)}
    runs = type(module).forward is not nn.Module.forward  # a ModuleList only holds its children
    return runs and bool(units) and units <= {module, *module.children()}


def compile_method(
    module: nn.Module, name: str, training: bool, finish: Callable = lambda result: result, **options: Any
) -> None:
    """Replaces one method of one module. `finish` receives each result of the compiled code."""
    dynamo = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, VERSIONS_PER_METHOD)
    dynamo.optimize_ddp = False  # it would cut each part up again, at DDP's buckets
    eager = getattr(module, name).__func__
    compiled = torch.compile(eager, **options)

    @wraps(eager)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        wanted = (self.training or torch.is_grad_enabled()) == training
        if wanted and not torch.compiler.is_compiling() and eager not in failed:
            try:
                return finish(compiled(self, *args, **kwargs))
            except ShortenTraceback as error:  # the compiler's own failures, which come before any work
                failed.add(eager)
                _warn(f"{eager.__qualname__} does not compile, so it runs eagerly", error)
        return eager(self, *args, **kwargs)

    # A deep copy, such as a weight average, rebinds a method to itself. A closure would run the original.
    setattr(module, name, MethodType(method, module))


@cache
def can_compile(device: str, backend: str | Callable = "inductor") -> bool:
    """Tries a small function, and says once if this host cannot compile."""
    try:
        torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(8, device=device))
    except Exception as error:  # no C compiler, no Triton, an old card or Python: each has its own type
        _warn("This host cannot compile, so the model runs eagerly", error)
        return False
    return True


def _warn(message: str, error: Exception) -> None:
    warn(f"{message}: {first_line(getattr(error, 'inner_exception', error))}.")
