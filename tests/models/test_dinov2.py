import pytest
import timm
import torch
import transformers
from comparing import assert_same_function, scrambled
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import densevit
from densevit.models.backbones.vit import DINOv2

ARCH = dict(width=16, depth=4, heads=2, patch=14)


@pytest.fixture(scope="module")
def published():
    peer = transformers.Dinov2Backbone.from_pretrained("facebook/dinov2-small", out_indices=[3, 6, 9, 12])
    return densevit.create_backbone("dinov2_small", pretrained=True).eval(), peer.eval()


@settings(max_examples=4, phases=[Phase.explicit, Phase.generate])
@given(size=st.tuples(st.integers(14, 130), st.integers(14, 130)))
@example(size=(67, 93))
def test_the_published_weights_equal_transformers(published, size):
    def error(actual, expected):
        return (actual - expected).norm() / expected.norm()

    ours, peer = published
    images = torch.randn(1, 3, *size, requires_grad=True)
    actual, expected = ours(images), peer(images).feature_maps
    assert max(map(error, actual, expected)) < 1e-4
    directions = [torch.randn_like(x) for x in expected]

    def gradients(model, outputs):
        named = {"images": images} | {k: p for k, p in model.named_parameters() if "mask_token" not in k}
        return dict(zip(named, torch.autograd.grad(outputs, list(named.values()), directions), strict=True))

    actual, expected = gradients(ours, actual), ours.convert_weights(gradients(peer, expected))
    for key in ("weight", "bias"):  # the peer's outputs share one norm
        actual[f"out_norms.3.{key}"] += sum(actual.pop(f"out_norms.{stage}.{key}") for stage in range(3))
    assert max(error(actual[name], expected[name]) for name in actual) < 1e-4


def test_equals_timm():
    sizes = dict(img_size=42, patch_size=14, embed_dim=16, depth=4, num_heads=2)
    peer = scrambled(timm.models.VisionTransformer(**sizes, init_values=1.0, num_classes=0))
    ours = DINOv2(ARCH, image_size=42, out_indices=(3,)).double()
    ours.load_state_dict(peer.state_dict())
    assert_same_function(
        ours, peer, (42, 42), lambda x: [peer.forward_features(x)[:, 1:].mT.unflatten(2, (3, 3))]
    )


@pytest.mark.parametrize(
    ("arch", "count"), [("small", 22_056_576), ("base", 86_580_480), ("large", 304_368_640)]
)
def test_parameter_count(arch, count):
    """The counts are the published files', which also hold a mask token."""
    with torch.device("meta"):
        model = DINOv2(arch, out_indices=(3,))
    assert sum(parameter.numel() for parameter in model.parameters()) + model.out_channels[0] == count
