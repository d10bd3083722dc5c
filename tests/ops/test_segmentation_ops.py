"""The fast torch paths of MPViT's and UperNet's operations, beside their definitions."""

from itertools import product
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_checks import assert_matches_definition, outputs_and_gradients
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.convolutions import conv3x3, depthwise
from densevit.ops.cpu import winograd
from densevit.ops.factorized_attention import factorized_attention
from densevit.ops.linear import grouped_linear, linear
from densevit.ops.pooling import adaptive_average
from densevit.ops.pyramid import add_enlarged
from densevit.ops.resampling import resize_matrix
from densevit.ops.resized_argmax import resized_argmax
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


@given(small, st.sampled_from([3, 5, 7]))
def test_depthwise(size, side):
    assert_matches_definition(depthwise, leaf(2, *size, 20), leaf(20, 1, side, side), leaf(20), name="auto")


@given(large, st.booleans(), st.booleans())
def test_winograd_convolution(size, biased, channels_last):
    x = leaf(2, *size, 5).movedim(3, 1) if channels_last else leaf(2, 5, *size)
    with mock.patch.multiple(winograd, LEAST_CHANNELS=1, LEAST_PIXELS=1, BAND_PIXELS=256):
        assert_matches_definition(conv3x3, x, leaf(3, 5, 3, 3), leaf(3) if biased else None, name="auto")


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
