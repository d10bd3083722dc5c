import pytest
import torch
from kernel_checks import SETTINGS, assert_compiles, assert_matches_definition

from densevit.ops import backend
from densevit.ops.overlaps import nms_mask
from densevit.ops.roi_align import pyramid_roi_align

devices = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.interpreted), pytest.param("cuda", marks=pytest.mark.gpu)],
)
ROIS = [
    [1, 3.3, 7.9, 40.2, 30.6],
    [0, -19.0, -6.5, 30.0, 110.0],  # it reaches outside
    [0, 20.0, 11.0, 20.0, 50.0],  # no width
    [1, 60.0, 50.0, 31.0, 20.0],  # inverted
    [1, 8.0, 8.0, 32.0, 56.0],  # whole numbers of samples
    [0, 5.0, 5.0, 90.0, 70.0],
]


def pooling(size, ratio, aligned, channels, device="cpu", dtype=torch.float32):
    shapes = [(2, channels, 19, 23), (2, channels, 10, 12), (2, channels, 1, 2)]
    maps = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    rois, levels = torch.tensor(ROIS, device=device), torch.tensor([0, 1, 0, 1, 1, 2], device=device)
    return lambda *maps: pyramid_roi_align(maps, [4, 8, 64], rois, levels, size, ratio, aligned), *maps


@pytest.mark.parametrize(("device", "dtype"), SETTINGS)
@pytest.mark.parametrize("settings", [(3, 0, True, 5), (2, 2, True, 3), (1, 0, False, 260)])
def test_roi_align_equals_the_definition(settings, device, dtype):
    assert_matches_definition(*pooling(*settings, device, dtype))


@pytest.mark.parametrize("settings", [(7, 0, True, 256), (14, 2, False, 8)])
def test_roi_align_compiles(settings):
    assert_compiles(*pooling(*settings, dtype=torch.bfloat16))


@devices
@pytest.mark.parametrize(("count", "threshold"), [(1, 0.5), (128, 0.7), (300, 0.3)])
def test_suppression_equals_torchvisions(count, threshold, device):
    corners = 30 * torch.rand(3, count, 2, device=device)
    boxes = torch.cat([corners, corners + 20 * torch.rand_like(corners)], dim=2)
    classes = torch.randint(-1, 2, (3, count), device=device)
    boxes[0, 0, 2], boxes[classes < 0] = boxes[0, 0, 0], torch.nan
    expected = nms_mask(boxes, classes, threshold)
    with backend.using("triton"):
        assert nms_mask(boxes, classes, threshold).equal(expected)


@devices
def test_suppression_follows_a_chain_to_its_end(device):
    chain = torch.arange(141.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 2, 2])
    with backend.using("triton"):
        kept = nms_mask(chain[None].to(device), torch.zeros(1, 141, dtype=torch.long, device=device), 0.3)
    assert kept[0].cpu().equal(torch.arange(141) % 2 == 0)


def test_suppression_compiles():
    assert_compiles(nms_mask, torch.rand(2, 1000, 4), torch.zeros(2, 1000, dtype=torch.long), 0.7)
