from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_checks import SETTINGS, assert_compiles, assert_matches_definition

from densevit.ops import backend
from densevit.ops import gathered_windows as gathered
from densevit.ops.cpu import bands
from densevit.ops.cpu import window_attention as banded
from densevit.ops.window_attention import window_attention


def inputs(batch, height, width, heads, size, window, shift, device="cpu", dtype=torch.float32):
    """The map is not contiguous."""
    qkv = torch.randn(batch, width, height, 3 * heads * size, device=device, dtype=dtype).transpose(1, 2)
    padding = torch.randn(3 * heads * size, device=device, dtype=dtype)
    bias = torch.randn(heads, window**2, window**2, device=device).mT
    return qkv.requires_grad_(), padding.requires_grad_(), bias.requires_grad_(), window, shift


@st.composite
def shapes(draw):
    window = draw(st.integers(1, 7))
    batch, height, width, heads, size = (draw(st.integers(1, most)) for most in (3, 17, 17, 3, 5))
    return batch, height, width, heads, size, window, draw(st.integers(0, window - 1))


@given(shapes())
def test_bands_equal_the_definition(shape):
    with mock.patch.object(bands, "BAND_ELEMENTS", 5000):
        assert_matches_definition(window_attention, *inputs(*shape), name="auto")


@given(shapes())
def test_the_path_of_gpus_equals_the_definition(shape):
    with mock.patch.object(banded, "attend", gathered.fused):
        assert_matches_definition(window_attention, *inputs(*shape), name="auto")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shift", [0, 3])
def test_fused_attention_takes_the_bias_on_a_gpu(shift, dtype):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert_matches_definition(
            window_attention, *inputs(2, 25, 38, 3, 32, 7, shift, "cuda", dtype), name="auto"
        )


@pytest.mark.parametrize(("device", "dtype"), SETTINGS)
@pytest.mark.parametrize(
    "shape",
    [(2, 15, 9, 1, 32, 7, 3), (1, 7, 8, 2, 27, 7, 0), (1, 2, 5, 2, 46, 3, 1), (1, 13, 5, 1, 8, 12, 6)],
    ids=str,
)
def test_kernel_equals_the_definition(shape, device, dtype):
    if shape[5] > 8 and dtype == torch.float32:  # the kernel takes large windows in half precision only
        dtype = torch.float16
    assert_matches_definition(window_attention, *inputs(*shape, device, dtype))


@pytest.mark.parametrize(
    ("size", "window", "dtype"),
    [
        (32, 7, torch.bfloat16),
        pytest.param(27, 7, torch.float32, marks=pytest.mark.slow),
        pytest.param(46, 7, torch.float16, marks=pytest.mark.slow),
        pytest.param(32, 12, torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_kernel_compiles(size, window, dtype):
    pytest.importorskip("triton")
    assert_compiles(window_attention, *inputs(1, 15, 9, 3, size, window, window // 2, dtype=dtype))


@pytest.mark.gpu
def test_kernel_reaches_past_two_to_the_31_elements():
    qkv, *rest = inputs(1, 203, 301, 3, 32, 7, 3, "cuda", torch.bfloat16)
    batch = qkv.detach().repeat(2**31 // (qkv.numel() // 3) + 2, 1, 1, 1).requires_grad_()
    with backend.using("triton"):
        one, many = window_attention(qkv, *rest), window_attention(batch, *rest)
        torch.testing.assert_close(many[-1:], one)
        torch.testing.assert_close(
            torch.autograd.grad(many, batch, many)[0][-1:], *torch.autograd.grad(one, qkv, one)
        )
