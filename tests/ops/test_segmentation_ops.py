"""The fast torch paths of MPViT's and UperNet's operations, beside their definitions."""

from copy import deepcopy
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from kernel_checks import assert_matches_definition, outputs_and_gradients
from torch import nn
from torch.nn import functional as F

from densevit.benchmark.operations import count_operations
from densevit.layers.convolutions import adopt_convolutions
from densevit.layers.recompute import recompute
from densevit.ops import backend
from densevit.ops.convolutions import conv3x3, depthwise
from densevit.ops.cpu import winograd
from densevit.ops.dropout import dropout
from densevit.ops.factorized_attention import factorized_attention
from densevit.ops.linear import grouped_linear, linear
from densevit.ops.pooling import adaptive_average
from densevit.ops.pyramid import add_enlarged
from densevit.ops.resampling import resize_matrix
from densevit.ops.resized_argmax import resized_argmax, resized_logits
from densevit.ops.resized_cross_entropy import resized_cross_entropy

small = st.tuples(st.integers(1, 20), st.integers(1, 20))
large = st.tuples(st.integers(1, 130), st.integers(1, 130))


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


@given(small, large, st.booleans(), st.sampled_from([0, 1, 3, 5]))
def test_add_enlarged(source, target, align_corners, side):
    kernel = leaf(3, 3, side, side) if side else None
    inputs = leaf(2, 3, *target), leaf(2, 3, *source), align_corners, kernel
    assert_matches_definition(add_enlarged, *inputs, name="auto")


@given(small, large, st.booleans(), st.sampled_from([1.0, 100.0]))
def test_resized_cross_entropy(source, target, align_corners, scale):
    logits, labels = leaf(2, 150, *source) * scale, torch.randint(150, (2, *target))
    inputs = logits, labels, torch.rand(2, *target), align_corners
    assert_matches_definition(resized_cross_entropy, *inputs, name="auto")


@given(small, large, st.booleans())
def test_resized_argmax_is_interpolate_then_argmax(source, target, align_corners):
    logits = torch.randn(300, *source).double()
    matrices = [
        resize_matrix(*axis, align_corners, torch.float64) for axis in zip(source, target, strict=True)
    ]
    full = F.interpolate(logits[None], target, mode="bilinear", align_corners=align_corners)[0]
    assert torch.equal(resized_argmax(logits, *matrices), full.argmax(0))


@given(small | large, st.tuples(st.integers(1, 700), st.integers(1, 700)), st.booleans())
@example((40, 90), (300, 600), False)
def test_resized_logits_are_interpolated(source, target, align_corners):
    logits = torch.randn(3, *source).double()
    matrices = (
        resize_matrix(*axis, align_corners, torch.float64) for axis in zip(source, target, strict=True)
    )
    full = F.interpolate(logits[None], target, mode="bilinear", align_corners=align_corners)[0]
    torch.testing.assert_close(resized_logits(logits, *matrices), full)


@given(small, st.sampled_from([3, 5, 7]))
def test_depthwise(size, side):
    assert_matches_definition(depthwise, leaf(2, *size, 20), leaf(20, 1, side, side), leaf(20), name="auto")


@given(small | large, st.integers(1, 5), st.sampled_from([3, 5, 8]), st.booleans(), st.booleans())
@example((8, 8), 5, 5, True, True)
@example((4, 130), 1, 5, True, True)
def test_winograd_convolution(size, images, outputs, biased, channels_last):
    x = leaf(images, *size, 5).movedim(3, 1) if channels_last else leaf(images, 5, *size)
    weight, bias = leaf(outputs, 5, 3, 3), leaf(outputs) if biased else None
    with mock.patch.multiple(winograd, LEAST_CHANNELS=1, LEAST_PIXELS=1, BAND_ELEMENTS=2**14):
        assert_matches_definition(conv3x3, x, weight, bias, name="auto")


@pytest.mark.parametrize(
    "options", [{}, dict(stride=2), dict(dilation=2), dict(groups=2), dict(padding_mode="reflect")]
)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_an_adopted_convolution_keeps_its_results_and_their_layout(options, layout):
    stock = nn.Conv2d(128, 128, 3, padding=1, **options)
    adopt_convolutions(ours := deepcopy(stock), None)
    x = torch.randn(1, 128, 45, 47).contiguous(memory_format=layout)
    with mock.patch.object(winograd, "conv3x3", wraps=winograd.conv3x3) as fast:
        actual, expected = ours(x), stock(x)
    assert fast.called == (not options and layout == torch.channels_last)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert actual.is_contiguous(memory_format=layout)


def test_a_recomputed_linear_layer_does_not_repeat_its_product():
    x, weight = leaf(300, 200), leaf(9, 200)

    def step():
        recompute(lambda x: linear(x.sin(), weight), x, cheap=True).relu_().sum().backward()

    assert count_operations(step).macs.total() == 3 * x.numel() * len(weight)


@pytest.mark.parametrize(
    ("function", "definition", "shapes"),
    [
        (linear, F.linear, [(300, 200), (9, 200), (9,)]),
        (conv3x3, partial(F.conv2d, padding=1), [(1, 128, 46, 46), (128, 128, 3, 3), (128,)]),
    ],
)
def test_second_derivatives_and_torch_func_work_on_a_cpus_paths(function, definition, shapes):
    inputs = [0.1 * leaf(*shape) for shape in shapes]

    def derivatives(function):
        first = torch.autograd.grad(function(*inputs).sin().sum(), inputs[:2], create_graph=True)
        second = torch.autograd.grad(sum(each.square().mean() for each in first), inputs)
        return *second, torch.func.grad(lambda *given: function(*given).sin().sum(), 1)(*inputs)

    for actual, expected in zip(derivatives(function), derivatives(definition), strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_and_follows_torchs_seed(rate):
    x = torch.ones(1001, 999, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropout(x, rate), dropout(x, rate)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.002)
    assert (first + second == 0).float().mean().item() == pytest.approx(rate**2, abs=0.002)
    torch.testing.assert_close(*torch.autograd.grad(first.sum(), x), first)
    torch.manual_seed(0)
    assert torch.equal(dropout(x, rate), first)


@given(small, st.integers(1, 3))
def test_linears(size, groups):
    x = leaf(2, *size, groups, 200)
    assert_matches_definition(grouped_linear, x, leaf(groups * 9, 200), leaf(groups * 9), name="auto")
    assert_matches_definition(linear, x, leaf(9, 200), leaf(9), name="auto")


@given(small, st.integers(1, 3), st.sampled_from([3, 6, 17]))
def test_grouped_linear_as_on_a_gpu(size, groups, outputs):
    inputs = leaf(2, *size, groups, 6), leaf(groups * outputs, 6), leaf(groups * outputs)
    assert_matches_definition(grouped_linear, *inputs, name="auto")


def attention_by_the_paper(qkv, kernel, bias):
    """CoaT's formula for one image, path and head at a time, with no convolution."""
    batch, height, width, paths, _, heads, d = qkv.shape
    side = kernel.shape[-1]
    kernel, bias, results = kernel.view(paths, heads, d, side, side), bias.view(paths, heads, d), []
    for image, path, head in product(range(batch), range(paths), range(heads)):
        q, k, v = qkv[image, :, :, path, :, head].flatten(0, 1).unbind(1)
        padded = F.pad(v.view(height, width, d), (0, 0, *[side // 2] * 4))
        position = bias[path, head] + sum(
            kernel[path, head, :, y, x] * padded[y : y + height, x : x + width].flatten(0, 1)
            for y, x in product(range(side), repeat=2)
        )
        results.append(q / d**0.5 @ ((k.exp() / k.exp().sum(0)).T @ v) + q * position)
    return torch.stack(results).view(batch, paths, heads, height, width, d).permute(0, 3, 4, 1, 2, 5)


@given(st.tuples(*[st.integers(1, 6)] * 2), st.integers(1, 2), st.integers(1, 5), st.sampled_from([3, 5]))
def test_factorized_attention(size, paths, d, side):
    shapes = (2, *size, paths, 3, 2, d), (paths * 2 * d, 1, side, side), (paths * 2 * d,)
    inputs = [leaf(*shape).double() for shape in shapes]
    expected = outputs_and_gradients("plain", attention_by_the_paper, inputs)
    for name in ("plain", "torch"):
        torch.testing.assert_close(outputs_and_gradients(name, factorized_attention, inputs), expected)


@given(small, small)
def test_exportable_pooling_is_torchs(source, target):
    x = torch.randn(2, 3, *source)
    with backend.using("plain"):
        torch.testing.assert_close(adaptive_average(x, target), F.adaptive_avg_pool2d(x, target))
