"""Deformable and masked convolution, CARAFE and PSANet's masks, held to their definitions."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
from op_checks import assert_float32_rounded_once, devices, halves, output_and_gradients
from torch.nn import functional as F
from torch.testing import assert_close

from densevit.errors import UserError


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def noise(device, *shapes):
    """Maps are channels-last, as our backbones return them."""
    tensors = [torch.randn(shape, dtype=torch.float64).to(device) for shape in shapes]
    return [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]


def deformed(x, offset, mask, weight, bias, stride, padding, dilation, groups, moves):
    """Equation 1 of Zhu et al. (2018). On a pixel, the slope is the one towards the next."""
    offset = offset.unflatten(1, (moves, *weight.shape[2:], 2))
    shares, inside = [], True
    for axis in (0, 1):
        tap, pixel = (torch.arange(t.shape[axis - 2], device=x.device) for t in (weight, offset))
        tap, pixel = (t.view((-1, 1) if axis == 0 else (1, -1)) for t in (tap, pixel))
        position = offset[:, :, :, :, axis] + (tap * dilation[axis])[..., None, None]
        position = (position + pixel * stride[axis] - padding[axis])[..., None]
        cells, before = torch.arange(x.shape[2 + axis], device=x.device), position.detach().floor()
        shares.append(
            (cells == before) * (1 - position + before) + (cells == before + 1) * (position - before)
        )
        inside = inside & (position > -1)
    samples = torch.einsum(
        "ngcyx,ngijhwy,ngijhwx->ngcijhw", x.unflatten(1, (moves, -1)), shares[0] * inside, shares[1]
    )
    samples = (samples * mask.unflatten(1, (moves, 1, *weight.shape[2:]))).flatten(1, 2)
    sums = torch.einsum(
        "ngcijhw,gocij->ngohw", samples.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    )
    return sums.flatten(1, 2) + bias[:, None, None]


@devices
@given(
    size=pairs(5, 9),
    kernel=pairs(1, 3),
    conv=st.tuples(pairs(1, 2), pairs(0, 2), pairs(1, 2), st.integers(1, 2), st.integers(1, 3)),
    spread=st.sampled_from([0, 2]),
)
def test_deformable_convolutions_weigh_bilinear_samples(device, size, kernel, conv, spread):
    groups, moves = conv[3:]
    x, weight, bias = noise(device, (2, groups * moves, *size), (2 * groups, moves, *kernel), 2 * groups)
    size, taps = F.conv2d(x, weight, None, *conv[:4]).shape[2:], moves * kernel[0] * kernel[1]
    offset, mask = noise(device, (2, 2 * taps, *size), (2, taps, *size))
    inputs = x, spread * offset, mask, weight, bias
    assert_close(
        output_and_gradients(lambda *a: ops.modulated_deform_conv2d(*a, *conv), *inputs),
        output_and_gradients(lambda *a: deformed(*a, *conv), *inputs),
    )
    inputs, ones = (x, spread * offset, weight), torch.ones_like(mask)
    assert_close(
        output_and_gradients(lambda *a: ops.deform_conv2d(*a, *conv), *inputs),
        output_and_gradients(lambda x, o, w: deformed(x, o, ones, w, 0 * bias, *conv), *inputs),
    )


@devices
@pytest.mark.parametrize("wanted", [(0, 1, 2), (2,), (1,)])
def test_each_backward_pass_computes_the_gradients_once(device, wanted):
    inputs = noise(device, (2, 2, 5, 4), (2, 18, 3, 2), (3, 2, 3, 3))
    every = output_and_gradients(ops.deform_conv2d, *inputs)[1:]
    chosen = [inputs[index].requires_grad_() for index in wanted]
    output, library = ops.deform_conv2d(*inputs), torch.ops.torchvision
    direction = (torch.arange(output.numel()) % 7 - 3).view(output.shape).to(output)
    with mock.patch.object(library, "_deform_conv2d_backward", wraps=library._deform_conv2d_backward) as spy:
        for factor in (1, 2):
            grads = torch.autograd.grad(output, chosen, factor * direction, retain_graph=True)
            assert_close(grads, [factor * every[index] for index in wanted])
    assert spy.call_count == 2


@devices
def test_offsets_of_a_finer_level_are_read_as_mmcv_reads_them(device):
    inputs = noise(device, (2, 2, 3, 4), (2, 18, 5, 7), (2, 9, 5, 7), (2, 2, 3, 3), 2)
    conv = (1, 1), (1, 1), (1, 1), 1, 1

    def definition(x, offset, mask, *parameters):
        offset, mask = (t.flatten(1)[:, : 12 * t.shape[1]].reshape(2, -1, 3, 4) for t in (offset, mask))
        return deformed(x, offset, mask, *parameters, *conv)

    ours = output_and_gradients(lambda *a: ops.modulated_deform_conv2d(*a, *conv), *inputs)
    assert_close(ours, output_and_gradients(definition, *inputs))
    with pytest.raises(UserError, match=r"offsets for \(5, 7\) pixels and an output of \(7, 8\)"):
        ops.modulated_deform_conv2d(*inputs, 1, 3)


@devices
@halves
def test_deformable_convolutions_in_half_precision(device, dtype):
    x, offset, mask, weight = noise(device, (2, 4, 5, 300), (2, 18, 3, 298), (2, 9, 3, 298), (3, 4, 3, 3))
    assert_float32_rounded_once(ops.deform_conv2d, dtype, x, offset, weight)
    assert_float32_rounded_once(ops.modulated_deform_conv2d, dtype, x, offset, mask, weight)


@devices
@given(size=pairs(1, 7), kernel=pairs(0, 2), share=st.sampled_from([0, 0.3, 1]))
def test_masked_convolution_is_a_convolution_at_the_chosen_pixels(device, size, kernel, share):
    conv = ops.MaskedConv2d(3, 2, [2 * half + 1 for half in kernel], padding=kernel).double().to(device)
    (x,), mask = noise(device, (1, 3, *size)), torch.rand(1, *size).to(device) < share
    assert_close(conv(x, mask), conv(x) * mask)


@devices
@halves
def test_masked_convolution_under_autocast(device, dtype):
    conv, x = ops.MaskedConv2d(3, 2, 3, padding=1).to(device), torch.randn(1, 3, 5, 6).to(device, dtype)
    with torch.autocast(device, dtype):
        assert_close(conv(x, x[:, 0] > 0), conv(x) * (x[:, 0] > 0), atol=0.02, rtol=0.02)


@devices
@given(batch=st.integers(0, 2), size=pairs(1, 6), side=st.sampled_from([1, 3, 5]), counts=pairs(1, 3))
def test_carafe_weighs_each_window(device, batch, size, side, counts):
    groups, scale = counts
    inputs = noise(device, (batch, 2 * groups, *size), (batch, groups * side**2, *(scale * n for n in size)))

    def definition(x, masks):
        windows = F.pad(x, [side // 2] * 4).unfold(2, side, 1).unfold(3, side, 1).flatten(4)
        windows = windows.repeat_interleave(scale, 2).repeat_interleave(scale, 3).unflatten(1, (groups, 2))
        return (windows * masks.unflatten(1, (groups, 1, side**2)).movedim(3, -1)).sum(-1).flatten(1, 2)

    expected = output_and_gradients(definition, *inputs)
    assert_close(output_and_gradients(ops.CARAFE(side, groups, scale), *inputs), expected)
    naive = ops.CARAFENaive(side, groups, scale)
    assert_close(naive(*inputs), expected[0])
    if device == "cuda":  # mmcv asserts it
        assert_close(output_and_gradients(naive, *inputs), expected)


@devices
@halves
def test_carafe_in_half_precision(device, dtype):
    assert_float32_rounded_once(ops.CARAFE(3, 1, 2), dtype, *noise(device, (2, 4, 3, 5), (2, 9, 6, 10)))


@devices
@given(size=pairs(1, 4), window=pairs(1, 8), kind=st.sampled_from(["collect", "distribute"]))
def test_psa_mask_places_each_window_around_its_pixel(device, size, window, kind):
    def definition(x):
        pairs = x.new_zeros(2, *size, *size) + 0 * x.sum()
        for y, x_, row, column in itertools.product(*map(range, size + size)):
            i, j = row - y + (window[0] - 1) // 2, column - x_ + (window[1] - 1) // 2
            if 0 <= i < window[0] and 0 <= j < window[1]:
                place = (row, column, y, x_) if kind == "collect" else (y, x_, row, column)
                pairs[:, *place] = x[:, i * window[1] + j, y, x_]
        return pairs.flatten(1, 2)

    (x,) = noise(device, (2, window[0] * window[1], *size))
    expected = [tensor.to(device) for tensor in output_and_gradients(definition, x.cpu())]
    assert_close(output_and_gradients(ops.PSAMask(kind, window), x), expected)


@devices
@halves
def test_psa_mask_in_half_precision(device, dtype):
    assert_float32_rounded_once(ops.PSAMask("collect", (3, 5)), dtype, *noise(device, (2, 15, 4, 3)))
