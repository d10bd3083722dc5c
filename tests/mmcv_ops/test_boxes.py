"""Soft-NMS, NMS groups and deformable RoI pooling, held to their definitions."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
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
from torchvision.ops import box_iou

thresholds = st.sampled_from([0, 0.3, 0.6])


@devices
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@given(
    count=st.integers(0, 40),
    offset=st.integers(0, 1),
    threshold=thresholds,
    min_score=st.sampled_from([1e-3, 0.3, 2]),
)
def test_soft_nms_lowers_the_neighbours_of_each_choice(device, method, count, offset, threshold, min_score):
    boxes, scores = random_boxes(count, 10).double(), torch.rand(count).double()
    overlaps = box_iou(*[boxes + torch.tensor([0, 0, offset, offset])] * 2).tolist()
    left, kept = dict(enumerate(scores.tolist())), {}
    while left:
        best = max(left, key=left.get)
        kept[best] = left.pop(best)
        for other, iou in enumerate(overlaps[best]):
            if other in left and method == "gaussian":
                left[other] *= math.exp(-(iou**2) / 0.4)
            elif other in left and iou >= threshold:
                left[other] *= 1 - iou if method == "linear" else 0
        left = {other: score for other, score in left.items() if score >= min_score}
    found, indices = ops.soft_nms(
        boxes.to(device), scores.to(device), threshold, 0.4, min_score, method, offset
    )
    assert indices.tolist() == list(kept)
    assert_close(
        found, torch.column_stack([boxes[list(kept)], boxes.new_tensor([*kept.values()])]).to(device)
    )


@devices
@halves
def test_soft_nms_keeps_boxes_exact_beside_half_scores(device, dtype):
    boxes, scores = 70_000 + random_boxes(60, 20).to(device), torch.randperm(60).to(device) / 64
    with torch.autocast(device, dtype):
        found = ops.soft_nms(boxes, scores.to(dtype))
    assert_close(found, ops.soft_nms(boxes, scores))


def test_soft_nms_keeps_boxes_without_area_and_leaves_its_inputs():
    boxes, scores = (
        torch.tensor([[2.0, 2, 2, 2]] * 2 + [[0, 0, 4, 4]] * 2),
        torch.tensor([0.9, 0.8, 0.7, 0.6]),
    )
    found, _ = ops.soft_nms(boxes, scores, method="gaussian")
    assert_close(found[:, 4], torch.tensor([0.9, 0.8, 0.7, 0.6 * math.exp(-2)]))
    assert_close(scores, torch.tensor([0.9, 0.8, 0.7, 0.6]))


@devices
@given(count=st.integers(0, 40), threshold=thresholds)
def test_nms_match_groups_each_box_with_its_suppressor(device, count, threshold):
    boxes, scores = random_boxes(count, 10), torch.rand(count)
    overlaps, groups = box_iou(boxes, boxes), []
    for index in scores.argsort(descending=True).tolist():
        if found := [group for group in groups if overlaps[group[0], index] >= threshold]:
            found[0].append(index)
        else:
            groups.append([index])
    ours = ops.nms_match(torch.column_stack([boxes, scores]).to(device), threshold)
    assert [group.tolist() for group in ours] == groups


@devices
@given(count=st.integers(0, 3), bins=st.tuples(st.integers(1, 2), st.integers(1, 3)), ratio=st.integers(0, 2))
def test_deformable_roi_pooling_averages_moved_bins(device, count, bins, ratio):
    features, offset = torch.randn(2, 3, 5, 7).double(), torch.randn(count, 2, *bins).double()
    rois = torch.column_stack([torch.arange(count) % 2, random_boxes(count, 12) - 2]).double()

    def definition(features, offset):
        output = torch.zeros(count, 3, *bins).double() + 0 * (features.sum() + offset.sum())
        for roi, row, column in itertools.product(range(count), *map(range, bins)):
            image, left, top, right, bottom = rois[roi].tolist()
            axes = []
            for axis, start, end, place, parts in (
                (1, top, bottom, row, bins[0]),
                (0, left, right, column, bins[1]),
            ):
                side = (end - start) / 2
                start = start / 2 - 0.5 + 0.3 * side * offset[roi, axis, row, column]
                samples = ratio or math.ceil(side / parts)
                axes.append([start + (place + (i + 0.5) / samples) * side / parts for i in range(samples)])
            for y, x in itertools.product(*axes):
                if -1 <= y <= 5 and -1 <= x <= 7:
                    value = bilinear(features[int(image)], y.clamp(0, 4), x.clamp(0, 6))
                    output[roi, :, row, column] += value / len(axes[0]) / len(axes[1])
        return output

    def pool(features, offset):
        return ops.deform_roi_pool(features, rois.to(device), offset, bins, 0.5, ratio, 0.3)

    inputs = (features, offset) if count else (features,)  # mmcv takes an empty offset for none
    ours = output_and_gradients(lambda x, o=None: pool(x, o), *(tensor.to(device) for tensor in inputs))
    expected = output_and_gradients(lambda x, o=offset: definition(x, o), *inputs)
    assert_close(ours, expected, check_device=False)


@devices
def test_deformable_roi_pooling_without_offsets_is_roi_align(device):
    features = torch.randn(1, 3, 11, 13).double().to(device).contiguous(memory_format=torch.channels_last)
    boxes = torch.cat([random_boxes(9, 30) - 5, torch.tensor([[4.0, 4, 4, 4], [2, 2, 14, 10]])])
    rois = F.pad(boxes, (1, 0)).to(features)
    assert_close(
        output_and_gradients(lambda x: ops.deform_roi_pool(x, rois, None, (2, 3), 0.5), features),
        output_and_gradients(lambda x: ops.roi_align(x, rois, (2, 3), 0.5), features),
    )


@devices
@halves
def test_deformable_roi_pooling_in_half_precision(device, dtype):
    rois = F.pad(random_boxes(9, 40), (1, 0)).to(device)
    inputs = torch.randn(1, 4, 30, 30).to(device), torch.randn(9, 2, 3, 3).to(device)
    assert_float32_rounded_once(
        lambda x, offset: ops.deform_roi_pool(x, rois, offset, 3, 0.5), dtype, *inputs
    )
