"""The Triton kernels of MPViT and UperNet."""

import pytest
import torch
from kernel_checks import SETTINGS, assert_compiles, assert_matches_definition

from densevit.ops import backend
from densevit.ops.factorized_attention import factorized_attention
from densevit.ops.pyramid import add_enlarged
from densevit.ops.resampling import resize_matrix, resize_rows
from densevit.ops.resized_argmax import resized_argmax
from densevit.ops.resized_cross_entropy import resized_cross_entropy

pytest.importorskip("triton")

each_setting = pytest.mark.parametrize(("device", "dtype"), SETTINGS)
each_resize = pytest.mark.parametrize(
    ("source", "target", "align_corners"),
    [((2, 3), (3, 11), False), ((1, 3), (2, 4), True), ((3, 1), (2, 1), False)],
)


def strided(*shape, device="cpu", dtype=torch.float32):
    """A leaf that is not contiguous along its first axis."""
    return torch.randn(2 * shape[0], *shape[1:], device=device, dtype=dtype)[::2].requires_grad_()


def loss_inputs(source, target, classes, device="cpu", **options):
    labels = torch.randint(classes, (2, *target[::-1]), device=device).mT
    weights = torch.rand(labels.shape, device=device) * (labels != 1)
    return strided(2, classes, *source, device=device, **options), labels, weights


def attention_inputs(height, width, paths, heads, d, batch=2, **options):
    """Paths are outermost in memory, as a batched matmul leaves them."""
    qkv = strided(paths, batch, height, width, 3, heads, d, **options).movedim(0, 3)
    channels = paths * heads * d
    return qkv, strided(channels, 1, 7, 7, **options), strided(channels, **options)


@each_setting
@each_resize
def test_cross_entropy(source, target, align_corners, device, dtype):
    inputs = loss_inputs(source, target, 37, device, dtype=dtype)
    assert_matches_definition(resized_cross_entropy, *inputs, align_corners)


@each_setting
def test_a_label_outside_the_classes_gives_nan(device, dtype):
    logits, labels, weights = loss_inputs((2, 2), (4, 4), 3, device, dtype=dtype)
    with backend.using("triton"):
        assert resized_cross_entropy(logits, labels + 3, weights, False)[0].isnan()


@each_setting
@each_resize
def test_argmax(source, target, align_corners, device, dtype):
    matrices = [
        resize_rows(resize_matrix(start, 9, align_corners).flip(0), end, align_corners)
        for start, end in zip(source, target, strict=True)
    ]
    logits = strided(37, *source, device=device, dtype=dtype).detach()
    assert_matches_definition(lambda logits: resized_argmax(logits, *matrices), logits)


@each_setting
@each_resize
@pytest.mark.parametrize("convolved", [False, True])
def test_enlarge_shift_add(source, target, align_corners, convolved, device, dtype):
    options = dict(device=device, dtype=dtype)
    kernel = strided(5, 5, 3, 3, **options) if convolved else None
    fine, coarse = strided(2, 5, *target, **options), strided(2, 5, *source, **options)
    assert_matches_definition(add_enlarged, fine, coarse, align_corners, kernel)


@each_setting
@pytest.mark.parametrize("sizes", [(9, 11, 1, 1, 27, 1), (3, 2, 2, 2, 46, 2), (1, 1, 1, 1, 8, 1)])
def test_factorized_attention(sizes, device, dtype):
    assert_matches_definition(factorized_attention, *attention_inputs(*sizes, device=device, dtype=dtype))


def test_kernels_build_for_sm80_and_sm90():
    options = dict(dtype=torch.bfloat16)
    matrix = resize_matrix(5, 19, False)
    assert_compiles(resized_cross_entropy, *loss_inputs((5, 5), (19, 19), 150, **options), False)
    assert_compiles(resized_argmax, strided(150, 5, 5, **options).detach(), matrix, matrix)
    maps = strided(2, 32, 9, 9, **options), strided(2, 32, 5, 5, **options)
    assert_compiles(add_enlarged, *maps, False, strided(32, 32, 3, 3, **options))
    assert_compiles(factorized_attention, *attention_inputs(5, 7, 3, 8, 27, **options))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(5, 7, 3, 8, 46), (1, 1, 1, 8, 8)])
def test_attention_builds_for_other_widths_and_single_tokens(sizes, dtype):
    assert_compiles(factorized_attention, *attention_inputs(*sizes, dtype=dtype))


def assert_last_image_stands_alone(function, *batched):
    """An overflowing offset would make the end of a huge batch differ from the same image alone."""
    assert max(x.numel() for x in batched) > 2**31
    results = []
    for inputs in (batched, [x[-1:].detach().clone().requires_grad_(x.requires_grad) for x in batched]):
        with backend.using("triton"):
            output = function(*inputs)
            gradients = torch.autograd.grad(output, [x for x in inputs if x.requires_grad], output.detach())
        results.append([x[-1].clone() for x in (output, *gradients)])
    torch.testing.assert_close(*results, rtol=2e-2, atol=2e-2)


def huge(*shape):
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs a card of 80 GB")
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.gpu
def test_enlarge_shift_add_past_2_to_the_31():
    fine, coarse = huge(257, 128, 128, 512).movedim(3, 1), huge(257, 64, 64, 512).movedim(3, 1)
    assert_last_image_stands_alone(lambda fine, coarse: add_enlarged(fine, coarse, False), fine, coarse)


@pytest.mark.gpu
def test_factorized_attention_past_2_to_the_31():
    kernel, bias = huge(128, 1, 7, 7).detach() / 7, huge(128).detach()
    qkv = huge(342, 128, 128, 2, 3, 8, 8)
    assert_last_image_stands_alone(lambda qkv: factorized_attention(qkv, kernel, bias), qkv)


@pytest.mark.gpu
def test_cross_entropy_and_argmax_past_2_to_the_31():
    logits = huge(1, 128, 4100, 4100)
    labels, weights = logits.argmax(1), torch.ones(1, 4100, 4100, device="cuda")
    with backend.using("triton"):
        loss, right = resized_cross_entropy(logits, labels, weights, False)
        last_row = torch.autograd.grad(loss, logits)[0][0, :, -1].float()
        assert torch.equal(resized_argmax(logits[0].detach(), torch.eye(4100), torch.eye(4100)), labels[0])
    expected = logits[0, :, -1].float().softmax(0) - torch.eye(128, device="cuda")[labels[0, -1]].T
    assert right.all()
    torch.testing.assert_close(last_row, expected, rtol=0, atol=1e-2)
