"""A CPU's attention in bands, against torch's in float64."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from densevit.benchmark.memory import saved_activations
from densevit.ops.attention import attention
from densevit.ops.cpu import attention as cpu
from densevit.ops.cpu import bands
from densevit.ops.cpu.linear import has_onednn


def heads_of(batch, heads, queries, keys, width):
    """Views of tokens, as the layers make them."""
    shapes = [(batch, tokens, heads, width) for tokens in (queries, keys, keys)]
    return [torch.randn(shape).transpose(1, 2).requires_grad_() for shape in shapes]


def assert_as_torch(function, inputs, scale=None):
    def with_gradients(out):
        return out.float(), *torch.autograd.grad(out.sin().sum(), inputs)

    expected = F.scaled_dot_product_attention(*(x.double() for x in inputs), scale=scale)
    torch.testing.assert_close(
        with_gradients(function(*inputs)), with_gradients(expected), rtol=1e-4, atol=2e-5
    )


@given(st.tuples(*[st.integers(1, most) for most in (2, 3, 40, 30, 9)]), st.floats(0.05, 1))
def test_bands_give_torchs_result_and_gradients(shape, scale):
    with mock.patch.object(bands, "BAND_ELEMENTS", 16), mock.patch.object(cpu, "LEAST_QUERIES", 7):
        assert_as_torch(lambda *x: cpu.Attention.apply(*x, scale), heads_of(*shape), scale)


@pytest.mark.skipif(not has_onednn(), reason="the bands are for x86 CPUs")
def test_long_sequences_take_the_bands_and_keep_no_weights():
    inputs = heads_of(1, 2, 2500, 950, 32)
    assert cpu.pays(*inputs)
    assert_as_torch(attention, inputs)
    assert saved_activations(lambda: attention(*inputs), []) == sum(x.nbytes for x in inputs)


def test_torchs_switch_still_gives_second_derivatives():
    inputs = heads_of(1, 2, 800, 800, 32)

    def second(function):
        with sdpa_kernel(SDPBackend.MATH):
            [first] = torch.autograd.grad(function(*inputs).sin().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), inputs)

    torch.testing.assert_close(second(attention), second(F.scaled_dot_product_attention))
