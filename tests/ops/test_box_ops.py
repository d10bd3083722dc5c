"""RoIAlign over a pyramid, suppression and mask pasting, against torchvision and mmdet."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from torch.testing import assert_close

from densevit.ops import backend, overlaps
from densevit.ops import paste_masks as pasting
from densevit.ops.roi_align import pyramid_roi_align

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
seeds = st.integers(0, 10**6)


def random_boxes(*shape, side, smallest=0.0):
    """Some reach outside an image of that side."""
    corner = side * (1.2 * torch.rand(*shape, 2) - 0.2)
    return torch.cat([corner, corner + smallest + side * torch.rand(*shape, 2) ** 2], dim=-1)


@devices
@given(seeds, st.integers(0, 12), st.sampled_from([1, 2, 7]), st.sampled_from([0, 0, 2]), st.booleans())
def test_roi_align_equals_torchvision(device, seed, count, size, sampling_ratio, aligned):
    torch.manual_seed(seed)
    shapes = [(2, 3, 19, 23), (2, 3, 10, 12), (2, 3, 1, 2)]
    maps = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    rois = torch.cat([torch.randint(2, (count, 1)), random_boxes(count, side=90)], dim=1).to(maps[0])
    rois[:1, 3] = rois[:1, 1]  # no width
    levels = torch.randint(3, (count,), device=device)
    direction = torch.randn(count, 3, size, size).to(maps[0])

    def run(name):
        with backend.using(name):
            pooled = pyramid_roi_align(maps, [4, 8, 64], rois, levels, size, sampling_ratio, aligned)
        return pooled, torch.autograd.grad(pooled, maps, direction)

    assert_close(run("auto"), run("plain"))


@devices
def test_roi_align_of_half_precision_maps_keeps_positions_exact(device):
    maps = [torch.randn(1, 4, 9, 400, device=device).bfloat16()]
    rois = torch.tensor([[0, 1501.3, 3.3, 1522.9, 30.1]], device=device)
    with torch.autocast(device, torch.bfloat16):
        pooled = pyramid_roi_align(maps, [4], rois, rois[:, 0].long(), 7)
    assert_close(pooled, torchvision.ops.roi_align(maps[0].float(), rois, 7, 1 / 4, 0, True).bfloat16())


@given(seeds, st.integers(1, 9), st.integers(1, 9))
def test_iou_equals_torchvision(seed, rows, columns):
    torch.manual_seed(seed)
    first, second = random_boxes(2, rows, side=9, smallest=1), random_boxes(1, columns, side=9)
    assert_close(overlaps.pairwise_iou(first, second)[1], torchvision.ops.box_iou(first[1], second[0]))


@devices
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@given(seeds, st.integers(1, 60), st.sampled_from([0.1, 0.7]))
def test_suppression_is_greedy_within_each_set_and_class(device, as_on_a_gpu, seed, count, threshold):
    torch.manual_seed(seed)
    boxes, classes = random_boxes(3, count, side=10, smallest=20), torch.randint(-1, 2, (3, count))
    boxes[classes < 0] = torch.nan
    suppress = overlaps._shifted_nms if as_on_a_gpu else overlaps.nms_mask
    kept = suppress(boxes.to(device), classes.to(device), threshold).cpu()
    assert not kept[classes < 0].any()
    for corners, labels, found in zip(boxes, classes, kept, strict=True):
        for label in (0, 1):
            indices = (labels == label).nonzero()[:, 0]
            expected = indices[torchvision.ops.nms(corners[indices], -indices.float(), threshold)]
            assert_close(indices[found[indices]], expected)


@devices
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@given(seeds, st.integers(1, 5), st.sampled_from([0.5, 0.1, -1]))
def test_pasting_equals_mmdets(device, as_on_a_gpu, seed, count, threshold):
    torch.manual_seed(seed)
    masks, boxes = torch.rand(count, 6, 4), random_boxes(count, side=40).clamp(0, 41)
    boxes[0, 2] = boxes[0, 0]  # no width
    expected = torch.zeros(count, 41, 53)
    for index in range(count):
        window, place = _do_paste_mask(masks[index, None, None], boxes[index, None], 41, 53)
        expected[index][place] = window[0]
    with pytest.MonkeyPatch.context() as patch, backend.using("plain" if as_on_a_gpu else "auto"):
        patch.setattr(pasting, "PIXELS_AT_ONCE", 5000)
        pasted = pasting.paste_masks(masks.to(device), boxes.to(device), 41, 53, threshold).cpu()
    if threshold < 0:
        assert_close(pasted, (expected * 255).byte(), rtol=0, atol=1)
    else:
        assert ((pasted == (expected >= threshold)) | ((expected - threshold).abs() < 1e-5)).all()
