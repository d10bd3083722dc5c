from copy import deepcopy

import pytest
import timm
import torch
import transformers
from comparing import assert_same_function, scrambled
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import densevit
from densevit.errors import UserError
from densevit.models.backbones.vit import DINOv2

ARCH = dict(width=16, depth=4, heads=2, patch=14)


def error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.fixture(
    scope="module",
    params=["small", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("small_registers", "base"))],
)
def published(request):
    ours = densevit.create_backbone(f"dinov2_{request.param}", pretrained=True)
    name = ours.published().source.removeprefix("hf:")
    return ours.eval(), transformers.AutoBackbone.from_pretrained(name, out_indices=[3, 6, 9, 12]).eval()


@settings(max_examples=4, phases=[Phase.explicit, Phase.generate])
@given(size=st.tuples(st.integers(14, 130), st.integers(14, 130)))
@example(size=(67, 93))
def test_the_published_weights_equal_transformers(published, size):
    ours, peer = published
    images = torch.randn(1, 3, *size, requires_grad=True)
    actual, expected = ours(images), peer(images).feature_maps
    assert max(map(error, actual, expected)) < 1e-4
    bound = 1e-4
    if ours.out_channels[0] > 384:  # transformers' own fp32 gradients of the base are 1e-4 from its fp64 ones
        ours, peer, images, bound = deepcopy(ours).double(), deepcopy(peer).double(), images.double(), 2e-5
        actual, expected = ours(images), peer(images).feature_maps
    directions = [torch.randn_like(x) for x in expected]

    def gradients(model, outputs):
        named = {"images": images} | {k: p for k, p in model.named_parameters() if "mask_token" not in k}
        return dict(zip(named, torch.autograd.grad(outputs, list(named.values()), directions), strict=True))

    actual, expected = gradients(ours, actual), ours.convert_weights(gradients(peer, expected))
    for key in ("weight", "bias"):  # the peer's outputs share one norm
        actual[f"out_norms.3.{key}"] += sum(actual.pop(f"out_norms.{stage}.{key}") for stage in range(3))
    assert max(error(actual[name], expected[name]) for name in actual) < bound


def test_equals_timm():
    sizes = dict(img_size=42, patch_size=14, embed_dim=16, depth=4, num_heads=2)
    peer = scrambled(timm.models.VisionTransformer(**sizes, init_values=1.0, num_classes=0))
    ours = DINOv2(ARCH, image_size=42, out_indices=(3,)).double()
    ours.load_state_dict(peer.state_dict())
    assert_same_function(
        ours, peer, (42, 42), lambda x: [peer.forward_features(x)[:, 1:].mT.unflatten(2, (3, 3))]
    )


@pytest.mark.parametrize("size", [(56, 56), (30, 75), (14, 200)])
def test_registers_equal_transformers(size):
    sizes = dict(hidden_size=16, num_hidden_layers=4, num_attention_heads=2, patch_size=14, image_size=56)
    config = transformers.Dinov2WithRegistersConfig(**sizes, out_indices=[4])
    peer = scrambled(transformers.Dinov2WithRegistersBackbone(config)).float()
    ours = DINOv2(ARCH | dict(registers=4), image_size=56, out_indices=(3,))
    ours.load_state_dict(peer.state_dict())
    images = torch.randn(2, 3, *size)
    actual, expected = ours(images)[0], peer(images).feature_maps[0]
    assert error(actual, expected) < 1e-5
    direction = torch.randn_like(expected)
    (actual,) = torch.autograd.grad(actual, ours.register_tokens, direction)
    assert error(actual, *torch.autograd.grad(expected, peer.embeddings.register_tokens, direction)) < 1e-4


def test_registers_equal_timm_and_are_never_dropped():
    sizes = dict(img_size=42, patch_size=14, embed_dim=16, depth=4, num_heads=2, init_values=1.0)
    peer = scrambled(timm.models.VisionTransformer(**sizes, reg_tokens=4, no_embed_class=True, num_classes=0))
    ours = DINOv2(ARCH | dict(registers=4), image_size=42, out_indices=(3,)).double()
    ours.load_state_dict(peer.state_dict())
    images = torch.randn(2, 3, 42, 42, dtype=torch.float64)
    torch.testing.assert_close(ours(images)[0].flatten(2).mT, peer.forward_features(images)[:, 5:])
    for state in (peer.state_dict(), ours.state_dict()):
        with pytest.raises(UserError, match="learnt with register tokens"):
            DINOv2(ARCH, image_size=42, out_indices=(3,)).load_state_dict(state)


@pytest.mark.slow
def test_timms_published_registers_equal_timm():
    name = "vit_small_patch14_reg4_dinov2.lvd142m"
    peer = timm.create_model(name, pretrained=True, dynamic_img_size=True).eval()
    ours = densevit.create_backbone("dinov2_small_registers", pretrained=f"hf:timm/{name}").eval()
    images = torch.randn(1, 3, 70, 98)
    assert error(ours(images)[-1].flatten(2).mT, peer.forward_features(images)[:, 5:]) < 1e-4


def test_another_stride_is_the_same_model_on_a_padded_and_resized_image():
    own, strided = scrambled(DINOv2(ARCH)), DINOv2(ARCH, stride=16).double()
    strided.load_state_dict(own.state_dict())
    images = torch.randn(1, 3, 40, 64, dtype=torch.float64)
    resized = F.interpolate(F.pad(images, (0, 0, 0, 8)), (42, 56), mode="bilinear")
    assert strided.out_strides == (16,) * 4
    torch.testing.assert_close(strided(images), own(resized))


@pytest.mark.parametrize(
    ("arch", "count"),
    [("small", 22_056_576), ("base", 86_580_480), ("large", 304_368_640), ("small_registers", 22_058_112)],
)
def test_parameter_count(arch, count):
    """The counts are the published files', which also hold a mask token."""
    with torch.device("meta"):
        model = DINOv2(arch, out_indices=(3,))
    assert sum(parameter.numel() for parameter in model.parameters()) + model.out_channels[0] == count
