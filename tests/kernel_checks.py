"""Checks Triton kernels against their definitions: on a GPU, in the interpreter, and by building them."""

import os
import subprocess
import sys
from importlib.metadata import version
from unittest import mock

import pytest
import torch

from densevit.ops import backend

# Triton picks its interpreter on import, so these cases run in a child: see test_interpreter.py.
SETTINGS = [
    pytest.param("cpu", torch.float32, marks=pytest.mark.interpreted),
    pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
    pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def mend_interpreter():
    """Triton 3.6's interpreter takes a loop's bound by int() of a 1-D array, which recent NumPy refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


if os.environ.get("TRITON_INTERPRET") and version("triton").startswith("3.6."):
    mend_interpreter()


def outputs_and_gradients(name, function, inputs):
    """Every output of `function`, then the gradient of each input that requires one."""
    with backend.using(name):
        outputs = function(*inputs)
        outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
        smooth = [output for output in outputs if output.requires_grad]
        leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
        if not smooth:
            return outputs
        generator = torch.Generator().manual_seed(0)
        directions = [torch.randn(output.shape, generator=generator).to(output) for output in smooth]
        return [*outputs, *torch.autograd.grad(smooth, leaves, directions)]


def assert_matches_definition(function, *inputs, name="triton"):
    """Compares with the plain backend in float64, relative to each tensor's largest value."""
    floats = [x for x in inputs if torch.is_tensor(x) and x.is_floating_point()]
    tolerance = max(TOLERANCE[x.dtype] for x in floats)
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if any(x is f for f in floats) else x
        for x in inputs
    ]
    expected = outputs_and_gradients("plain", function, exact)
    for ours, theirs in zip(outputs_and_gradients(name, function, inputs), expected, strict=True):
        assert ours.shape == theirs.shape
        if theirs.is_floating_point():
            torch.testing.assert_close(
                ours.double(), theirs, rtol=0, atol=tolerance * theirs.abs().max().item() + 1e-6
            )
        else:  # rounding may decide a near tie
            assert (ours != theirs).float().mean() <= tolerance


def assert_compiles(function, *inputs):
    """Builds every kernel that a forward and backward pass launches, for sm_80 and sm_90. Runs none."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    built = []

    def build(kernel, *args, grid, warmup, **kwargs):
        for capability in (80, 90):
            target = GPUTarget("cuda", capability, 32)
            compiler = make_backend(target)
            bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
            options, *source = kernel._pack_args(compiler, kwargs, *bind(*args, **kwargs))
            binary = triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))
            assert binary.metadata.shared <= 99 * 1024  # what the smallest sm_8x card gives a block
            built.append(binary.asm["cubin"])

    with mock.patch.object(JITFunction, "run", build), mock.patch.object(backend, "_INTERPRETED", True):
        outputs_and_gradients("triton", function, inputs)
    assert built
    assert all(built)


def run_interpreted(*arguments):
    """Runs the `interpreted` tests in a child process."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "interpreted", *arguments]
    return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
