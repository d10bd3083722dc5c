"""The supplied operations, called through mmcv's autograd functions and held to their definitions."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from op_checks import (
    assert_float32_rounded_once,
    bilinear,
    devices,
    halves,
    output_and_gradients,
    random_boxes,
)
from torch.nn import functional as F
from torch.testing import assert_close

from densevit.errors import UserError


@devices
@given(count=st.integers(0, 40), offset=st.integers(0, 1), seed=st.integers(0, 99))
def test_nms_is_greedy_suppression(device, count, offset, seed):
    torch.manual_seed(seed)
    boxes, scores = random_boxes(count, 10), torch.rand(count)

    def iou(a, b):
        inner = (torch.min(a[2:], b[2:]) - torch.max(a[:2], b[:2]) + offset).relu().prod()
        return inner / ((a[2:] - a[:2] + offset).prod() + (b[2:] - b[:2] + offset).prod() - inner)

    kept = []
    for index in scores.argsort(descending=True).tolist():
        if all(iou(boxes[index], boxes[other]) <= 0.3 for other in kept):
            kept.append(index)
    assert ops.nms(boxes.to(device), scores.to(device), 0.3, offset)[1].tolist() == kept


@devices
@halves
def test_nms_keeps_boxes_exact_beside_half_scores(device, dtype):
    boxes = 70_000 + random_boxes(60, 20).to(device)
    scores = torch.randperm(60, device=device).float()
    with torch.autocast(device, dtype):
        kept = ops.nms(boxes, scores.to(dtype), 0.3)[1]
    assert_close(kept, ops.nms(boxes, scores, 0.3)[1])


@devices
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align_averages_bilinear_samples(device, layout, aligned):
    features = torch.randn(2, 3, 11, 13, dtype=torch.float64, device=device).contiguous(memory_format=layout)
    rois = features.new_tensor([[1, 2.5, 3.1, 17.2, 12.3], [0, 6.0, 1.7, 9.9, 19.0]])

    def definition(features):
        bins = []
        for image, *box in rois.tolist():
            left, top, right, bottom = (value / 2 - 0.5 * aligned for value in box)
            down, across = math.ceil((bottom - top) / 2), math.ceil((right - left) / 3)
            ys = [top + (i + 0.5) * (bottom - top) / (2 * down) for i in range(2 * down)]
            xs = [left + (i + 0.5) * (right - left) / (3 * across) for i in range(3 * across)]
            points = [features.new_tensor(point) for point in itertools.product(ys, xs)]
            samples = torch.stack([bilinear(features[int(image)], *p.view(2, 1)) for p in points], dim=1)
            bins.append(samples.view(3, 2, down, 3, across).mean((2, 4)))
        return torch.stack(bins)

    ours = output_and_gradients(lambda x: ops.roi_align(x, rois, (2, 3), 0.5, 0, "avg", aligned), features)
    assert_close(ours, output_and_gradients(definition, features))


@devices
@halves
def test_roi_align_in_half_precision(device, dtype):
    rois = F.pad(random_boxes(9, 40), (1, 0)).to(device)
    features = torch.randn(1, 4, 30, 30, device=device).contiguous(memory_format=torch.channels_last)
    assert_float32_rounded_once(lambda x: ops.roi_align(x, rois, 7, 0.5), dtype, features)


@devices
def test_roi_align_without_rois(device):
    features = torch.randn(1, 4, 9, 9, device=device)
    output, gradient = output_and_gradients(lambda x: ops.roi_align(x, x.new_zeros(0, 5), 7), features)
    assert output.shape == (0, 4, 7, 7)
    assert not gradient.any()


@devices
@given(gamma=st.sampled_from([0.0, 0.5, 2.0]), alpha=st.floats(0, 1), weighted=st.booleans())
def test_focal_loss_equals_mmdets(device, gamma, alpha, weighted):
    logits = 3 * torch.randn(5, 12, dtype=torch.float64, device=device).T
    labels = torch.arange(12, device=device) % 6
    weight = logits.new_tensor([0.5, 2, 3, 0, 1.5, 1] if weighted else [1] * 6)

    def ours(x):
        return ops.sigmoid_focal_loss(x, labels, gamma, alpha, weight[:5] if weighted else None, "none")

    def theirs(x):
        return py_sigmoid_focal_loss(x, F.one_hot(labels)[:, :5], weight[labels], gamma, alpha, "none")

    assert_close(output_and_gradients(ours, logits), output_and_gradients(theirs, logits))


@devices
@halves
def test_focal_loss_in_half_precision_with_saturated_logits(device, dtype):
    logits = torch.tensor([[-200.0, 200, 0.3], [200, -200, -9]], device=device)
    labels = torch.tensor([0, 3], device=device)
    assert_float32_rounded_once(
        lambda x: ops.sigmoid_focal_loss(x, labels, 0.5, 0.25, None, "none"), dtype, logits
    )


SHAPES = [(3, 5), (2, 2)]


def deformable_inputs(device):
    shapes = [(2, 19, 2, 4), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2)]
    return [1.4 * torch.rand(shape, dtype=torch.float64, device=device) - 0.2 for shape in shapes]


def deformable(value, locations, weights):
    shapes, starts = torch.tensor(SHAPES, device=value.device), torch.tensor([0, 15], device=value.device)
    return MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights, 64)


@devices
def test_deformable_attention_sums_weighted_samples(device):
    def definition(value, locations, weights):
        output = value.new_zeros(2, 3, 2, 4)
        for index in itertools.product(*map(range, weights.shape)):
            image, query, head, level, _ = index
            height, width = SHAPES[level]
            grid = value.split([15, 4], dim=1)[level][image, :, head].T.unflatten(1, (height, width))
            x, y = locations[index].view(2, 1)
            output[image, query, head] += weights[index] * bilinear(grid, y * height - 0.5, x * width - 0.5)
        return output.flatten(2)

    inputs = deformable_inputs(device)
    assert_close(output_and_gradients(deformable, *inputs), output_and_gradients(definition, *inputs))


@devices
@halves
def test_deformable_attention_in_half_precision(device, dtype):
    assert_float32_rounded_once(deformable, dtype, *deformable_inputs(device))


def test_missing_operations_name_themselves_and_the_remedy():
    with pytest.raises(UserError, match=r"nms_rotated.*conda-forge"):
        ops.nms_rotated(torch.rand(3, 5), torch.rand(3), 0.5)
    with pytest.raises(UserError, match="pool_mode='max'"):
        ops.roi_align(torch.rand(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]]), 2, 1.0, 0, "max")
