"""The MLPs that a CPU runs in bands, and recomputes."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from densevit.benchmark.memory import saved_activations
from densevit.layers.linear import Linear
from densevit.layers.mlp import NormedMLP
from densevit.layers.reduced_attention import ConvMLP
from densevit.ops import backend
from densevit.ops.cpu import bands

shapes = st.tuples(st.integers(1, 5), st.integers(1, 67), st.integers(1, 5))


def small_bands():
    return mock.patch.multiple(bands, BAND_ELEMENTS=64, LEAST_TOKENS=16)


def normed(width, hidden):
    return NormedMLP(nn.LayerNorm(width), Linear(width, hidden), Linear(hidden, width))


def with_gradients(mlp, x):
    out = mlp(x)
    return out, torch.autograd.grad(out.sin().sum(), [x, *mlp.parameters()])


@given(shapes, st.booleans())
def test_bands_give_the_definitions_result(shape, convolutional):
    mlp = (ConvMLP(4, 12, conv=True, relu=True) if convolutional else normed(4, 11)).double()
    x = torch.randn(*shape, 4, dtype=torch.float64, requires_grad=True)
    with small_bands():
        actual = with_gradients(mlp, x)
    with backend.using("plain"):
        torch.testing.assert_close(actual, with_gradients(mlp, x))


def test_on_a_cpu_an_mlp_keeps_only_its_input_and_hidden_layer():
    mlp, x = normed(8, 32), torch.randn(1, 10, 10, 8, requires_grad=True)
    assert saved_activations(lambda: mlp(x), mlp.parameters()) == 100 * (8 + 32) * 4


@pytest.mark.parametrize(("short_of_memory", "calls"), [(False, 1), (True, 2)])
def test_other_devices_recompute_only_when_memory_is_short(short_of_memory, calls):
    mlp, seen = normed(8, 32).to("meta"), []
    mlp.norm.register_forward_hook(lambda *_: seen.append(1))
    with backend.tuned(short_of_memory=short_of_memory):
        mlp(torch.randn(1, 3, 3, 8, device="meta", requires_grad=True)).sum().backward()
    assert len(seen) == calls


def test_a_hook_sees_the_whole_hidden_layer():
    mlp, x, seen = normed(4, 11), torch.randn(2, 40, 5, 4), []
    mlp.fc1.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    with small_bands():
        mlp(x)
    assert seen == [(2, 40, 5, 11)]
