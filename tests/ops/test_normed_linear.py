from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_checks import assert_matches_definition

from densevit.benchmark.memory import saved_activations
from densevit.layers.reduced_attention import ConvMLP
from densevit.ops import backend, cache_bands
from densevit.ops.normed_linear import normed_linear


def small_bands():
    return mock.patch.object(cache_bands, "BAND_ELEMENTS", 64)


def parameters(width, hidden, layers, dtype=torch.float64):
    shapes = [(width,), (width,), (hidden, width), (hidden,), (width, hidden), (width,)][: 2 + 2 * layers]
    return [torch.randn(shape, dtype=dtype).mul(0.3).requires_grad_() for shape in shapes]


def call(x, tensors):
    return normed_linear(x, 1e-5, *zip(tensors[::2], tensors[1::2], strict=True))


def with_gradients(function, inputs):
    out = function()
    return out, torch.autograd.grad(out.sin().sum(), inputs)


@given(rows=st.sampled_from([1, 7, 1500, 2311]), width=st.integers(2, 9), layers=st.integers(1, 2))
def test_equals_its_definition(rows, width, layers):
    x = torch.randn(rows, 2, width, dtype=torch.float64, requires_grad=True)
    tensors = parameters(width, 11, layers)
    with small_bands():
        actual = with_gradients(lambda: call(x.transpose(0, 1), tensors), [x, *tensors])
    with backend.using("plain"):
        torch.testing.assert_close(
            actual, with_gradients(lambda: call(x.transpose(0, 1), tensors), [x, *tensors])
        )


@pytest.mark.parametrize("threads", [1, 2])  # torch picks other kernels for a single thread
def test_equals_its_definition_in_float32(threads):
    x, tensors = torch.randn(2100, 20, requires_grad=True), parameters(20, 48, 2, torch.float32)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with small_bands():
            assert_matches_definition(lambda x, *tensors: call(x, tensors), x, *tensors, name="auto")
    finally:
        torch.set_num_threads(before)


def test_an_mlp_keeps_only_its_input_and_hidden_layer():
    x, tensors = torch.randn(100, 8, requires_grad=True), parameters(8, 32, 2, torch.float32)
    assert saved_activations(lambda: call(x, tensors), tensors) == 100 * (8 + 32) * 4


@pytest.mark.parametrize("shape", [(3, 67, 5), (5, 2, 1), (1, 40, 3)])
def test_the_convolutional_mlp_is_the_same_in_pieces(shape):
    mlp = ConvMLP(4, 12, conv=True, relu=True).double()
    x = torch.randn(*shape, 4, dtype=torch.float64, requires_grad=True)
    with small_bands():
        actual = with_gradients(lambda: mlp(x), [x, *mlp.parameters()])
    with backend.using("plain"):
        torch.testing.assert_close(actual, with_gradients(lambda: mlp(x), [x, *mlp.parameters()]))
