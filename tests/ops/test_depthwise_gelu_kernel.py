import pytest
import torch
from kernel_checks import SETTINGS, assert_compiles, assert_matches_definition

from densevit.ops.convolutions import depthwise_gelu

pytest.importorskip("triton")


def inputs(size, **options):
    batch, height, width, channels = size
    x = torch.randn(batch, width, height, channels, **options).transpose(1, 2)
    parts = x, torch.randn(channels, 1, 3, 3, **options) / 3, torch.randn(channels, **options)
    return [part.requires_grad_() for part in parts]


@pytest.mark.parametrize(("device", "dtype"), SETTINGS)
@pytest.mark.parametrize("size", [(2, 11, 19, 5), (1, 1, 1, 70)])
def test_depthwise_gelu(size, device, dtype):
    assert_matches_definition(depthwise_gelu, *inputs(size, device=device, dtype=dtype))


def test_it_builds_for_sm80_and_sm90():
    assert_compiles(depthwise_gelu, *inputs((2, 5, 7, 128), dtype=torch.bfloat16))
