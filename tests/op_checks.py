"""What the tests of the supplied mmcv operations share."""

import pytest
import torch
from torch.testing import assert_close

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def random_boxes(count, side):
    corner = torch.rand(count, 2) * side
    return torch.cat([corner, corner + 1 + torch.rand(count, 2) * side / 2], dim=1)


def output_and_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    weights = (torch.arange(output.numel()) % 7 - 3).view(output.shape).to(output)
    return output, *torch.autograd.grad(output, inputs, weights)


def assert_float32_rounded_once(function, dtype, *inputs):
    inputs = [tensor.to(dtype) for tensor in inputs]
    with torch.autocast(inputs[0].device.type, dtype):
        ours = output_and_gradients(function, *inputs)
    exact = output_and_gradients(function, *(tensor.float() for tensor in inputs))
    assert_close(ours, [tensor.to(dtype) for tensor in exact])


def bilinear(image, y, x):
    """A (C, H, W) image at a point in pixels, with zeros outside."""
    rows = (1 - (torch.arange(image.shape[1], device=image.device) - y).abs()).relu()
    columns = (1 - (torch.arange(image.shape[2], device=image.device) - x).abs()).relu()
    return (image * rows[:, None] * columns).sum((1, 2))
