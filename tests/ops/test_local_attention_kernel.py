import pytest
import torch
from kernel_checks import SETTINGS, assert_compiles, assert_matches_definition

from densevit.ops.local_attention import local_attention


def inputs(shape, window, relative, device="cpu", dtype=torch.float32):
    """q, k and v are strided views of one tensor, as in a ViT."""
    qkv = torch.randn(*shape[:3], 3, *shape[3:], device=device, dtype=dtype, requires_grad=True)
    table = torch.randn(shape[3], window, window, shape[4], device=device, dtype=dtype, requires_grad=True)
    return (qkv, table) if relative else (qkv,)


def attend(window, masked):
    def function(qkv, relative=None):
        q, k, v = qkv.unbind(3)
        return local_attention(q * 0.25, k, v, window, relative, masked)

    return function


@pytest.mark.parametrize(("device", "dtype"), SETTINGS)
@pytest.mark.parametrize(
    ("shape", "window", "relative", "masked"),
    [((2, 5, 6, 3, 6), 3, True, True), ((1, 2, 4, 2, 8), 5, True, False), ((2, 3, 1, 1, 20), 3, False, True)],
)
def test_kernel_equals_the_definition(shape, window, relative, masked, device, dtype):
    assert_matches_definition(attend(window, masked), *inputs(shape, window, relative, device, dtype))


@pytest.mark.parametrize(("size", "relative"), [(8, True), (64, False)])
def test_kernel_compiles(size, relative):
    assert_compiles(attend(7, relative), *inputs((2, 14, 14, 8, size), 7, relative, dtype=torch.bfloat16))
