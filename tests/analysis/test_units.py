"""Units of real architectures, and what holds for every analysis."""

import weakref
from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from comparing import scrambled
from mmdet.models.backbones import ResNet, SwinTransformer
from mmseg.models.backbones import ResNetV1c
from pytest import approx
from timm.models import resnet, swin_transformer, vision_transformer
from tiny_backbones import TINY, tiny
from torch import nn

from densevit.analysis.attention import attention_maps
from densevit.analysis.cka import CKA, cka
from densevit.analysis.common import NotApplicable, units_of
from densevit.analysis.features import FeatureExtractor
from densevit.analysis.fourier import Fourier, fourier
from densevit.analysis.hessian import hessian_spectrum
from densevit.analysis.landscape import loss_landscape
from densevit.analysis.lesions import lesions
from densevit.analysis.noise import noise_robustness
from densevit.analysis.variance import Variance, variance
from densevit.models.backbones.resnet import FrozenResNet, SASAResNet
from densevit.models.backbones.swin import SwinTransformer as OurSwin
from densevit.models.backbones.vit import ViT
from densevit.ops import backend
from densevit.ops.roi_align import pyramid_roi_align

OTHERS = {
    "pvt classifier": lambda: tiny("pvt", classify=True),
    "local vit": lambda: tiny("vit", window=3, pool="mean"),
    "detr resnet": lambda: FrozenResNet(dict(depths=(2, 1, 1, 1), width=8)),
    "mmdet resnet": lambda: ResNet(50, stem_channels=4, base_channels=2),
    "mmseg resnet": lambda: ResNetV1c(depth=18, stem_channels=4, base_channels=4),
    "mmdet swin": lambda: SwinTransformer(embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2)),
}


def features(model, images):
    return list(FeatureExtractor(model).visit(images, lambda unit, maps: maps.clone()).values())


def total(images):
    @torch.no_grad()
    def score(model):
        output = model(images)
        return (output[-1] if isinstance(output, tuple | list) else output).square().sum().item()

    return score


@pytest.mark.parametrize("name", [*TINY, *OTHERS])
def test_every_unit_gives_a_map_and_every_lesion_tells(name):
    model = OTHERS[name]() if name in OTHERS else tiny(name, (64, 96))
    scrambled(nn.Sequential(model))
    images, tap = torch.randn(1, 3, 64, 96).double(), FeatureExtractor(model)
    shapes = tap.visit(images, lambda unit, maps: maps.shape)
    assert list(shapes) == list(tap.units)
    assert all(len(shape) == 4 and 3 * shape[2] == 2 * shape[3] for shape in shapes.values())
    described = tap.described()
    assert (described[0]["kind"], described[0]["depth"], described[-1]["depth"]) == ("stem", 0, 1)
    assert len({unit["name"] for unit in described}) == len(described)
    if name != "mmdet resnet":  # its sixteen blocks are like mmseg's
        changes = [unit["change"] for unit in lesions(model, total(images), whole_branches=True)["units"]]
        assert all(changes) and len(set(changes)) == len(changes)
    if any(unit.span for unit in tap.units):
        result = attention_maps(model, [images])
        assert np.sum(result["attention"]["matrix"], 1) == approx(1)
        assert all(0 < unit["locality"] < np.hypot(*unit["grid"]) for unit in result["units"])


def twins(family):
    if family == "resnet":
        peer = resnet.ResNet(resnet.Bottleneck, (2, 1, 1, 1), stem_width=8, channels=(16, 32, 64, 128))
        peer.conv1, peer.bn1 = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16)
        peer.layer1[0].conv1 = nn.Conv2d(16, 16, 1, bias=False)
        peer.layer1[0].downsample = nn.Sequential(nn.Conv2d(16, 64, 1, bias=False), nn.BatchNorm2d(64))
        return SASAResNet(dict(depths=(2, 1, 1, 1), width=16), attention_stages=()), peer, 32
    if family == "vit":
        peer = vision_transformer.VisionTransformer(32, 8, embed_dim=16, depth=4, num_heads=2)
        return ViT(TINY["vit"], image_size=32), peer, 32
    sizes = dict(depths=(2, 2), num_heads=(1, 2))
    peer = swin_transformer.SwinTransformer(56, embed_dim=8, **sizes)
    return OurSwin(dict(width=8, depths=(2, 2), heads=(1, 2)), out_indices=(1,), classify=True), peer, 56


@pytest.mark.parametrize("family", ["resnet", "vit", "swin"])
def test_timm_models_have_the_same_units_as_ours(family):
    ours, peer, side = twins(family)
    ours.double().load_state_dict(scrambled(peer).state_dict(), strict=False)
    images = torch.randn(2, 3, side, side).double()
    assert list(units_of(ours).values()) == list(units_of(peer).values())
    torch.testing.assert_close(features(ours, images), features(peer, images))

    def last_feature(model):
        return features(model, images)[-1].square().sum().item()

    for whole in (False, True):
        one, other = ([u["change"] for u in lesions(m, last_feature, whole)["units"]] for m in (ours, peer))
        assert one == approx(other)
    if family != "resnet":
        one, other = (attention_maps(model, [images]) for model in (ours, peer))
        assert [unit["heads"] for unit in one["units"]] == [approx(unit["heads"]) for unit in other["units"]]
        for part in {"attention", "positions"} & set(one):
            assert np.array(one[part]["matrix"]) == approx(np.array(other[part]["matrix"]), abs=1e-9)


def test_a_unit_is_read_after_its_residual_sum_and_without_the_class_token():
    model, images = tiny("vit", (32, 32)).eval(), torch.randn(2, 3, 32, 32)
    found = features(model, images)
    assert len(found) == 9
    torch.testing.assert_close(found[2::2], list(model(images)))


def test_a_spatial_lesion_replaces_the_convolution_and_skips_strided_blocks():
    model = scrambled(SASAResNet(dict(depths=(1, 2, 1, 1), width=16), attention_stages=()))
    score = total(torch.randn(1, 3, 32, 32).double())
    result = lesions(model, score)
    assert [unit["name"] for unit in result["units"]] == ["conv 1", "conv 3"]
    model.stages[1][1].branch.conv2 = nn.Identity()
    assert result["clean"] + result["units"][1]["change"] == approx(score(model))


def test_the_paths_of_mpvit_are_told_apart():
    model, images = scrambled(tiny("mpvit")), torch.randn(1, 3, 32, 32).double()
    changes = {unit["name"]: unit["change"] for unit in lesions(model, total(images))["units"]}
    cut = deepcopy(model)
    last = cut.stages[1].blocks[0].mlp.branch.fc2
    last.weight.data[16:32], last.bias.data[16:32] = 0, 0
    assert total(images)(cut) - total(images)(model) == approx(changes["mlp 2, path 2"])
    before, after = (variance(each, [images])["units"] for each in (model, cut))
    changed = [one["name"] for one, other in zip(before, after, strict=True) if one != other]
    assert changed[:2] == ["mlp 2, path 2", "conv 4"]


def test_an_unknown_architecture_says_so():
    with torch.device("meta"):
        look_alike = timm.create_model("swinv2_tiny_window8_256", depths=(1, 1, 1, 1))
    with pytest.raises(NotApplicable, match="SwinTransformerV2"):
        units_of(look_alike)
    with pytest.raises(NotApplicable, match="no patch-to-patch"):
        attention_maps(tiny("mpvit"), [torch.randn(1, 3, 32, 32)])


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_model_is_bit_identical_afterwards(interrupted):
    model, images, calls = tiny("alternet").train(), torch.randn(4, 3, 32, 32), []
    before, output = deepcopy(model.state_dict()), deepcopy(model).eval()(images)

    def loss(model, batch=None):
        calls.append(model.training)
        if interrupted and len(calls) == 2:
            raise KeyboardInterrupt
        return model(images)[0].square().mean()

    def batches():
        yield images
        if interrupted:
            raise KeyboardInterrupt

    for analysis in [
        *(
            lambda function=function: function(model, batches())
            for function in (fourier, variance, cka, attention_maps)
        ),
        lambda: hessian_spectrum(model, loss, batches(), top=1, tolerance=0.5),
        lambda: loss_landscape(model, loss, [None], points=3),
        lambda: lesions(model, lambda model: loss(model).item()),
        lambda: noise_robustness(model, lambda model: loss(model).item(), frequencies=[0.5]),
    ]:
        calls.clear()
        with pytest.raises(KeyboardInterrupt) if interrupted else nullcontext():
            analysis()
        assert not any(calls) and not backend.is_plain()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.eval()(images), output, rtol=0, atol=0)


def test_nothing_is_kept_from_one_batch_to_the_next():
    tap, meters, made = FeatureExtractor(tiny("vit", (16, 16))), [Fourier(), Variance(), CKA()], []

    class Watched:
        def measure(self, maps):
            made.append(weakref.ref(maps))

        def add(self, values):
            pass

    def held(value):
        if isinstance(value, torch.Tensor):
            return value.untyped_storage().nbytes()
        parts = getattr(value, "__dict__", value)
        return (
            sum(map(held, parts.values() if isinstance(parts, dict) else parts))
            if isinstance(parts, dict | list)
            else 0
        )

    sizes = []
    for _ in range(4):
        tap.feed(torch.randn(4, 3, 16, 16), [*meters, Watched()])
        sizes.append(held(meters))
    assert len(set(sizes)) == 1 and sizes[0] > 0
    assert made and not any(reference() is not None for reference in made)


def test_plain_roi_align_has_second_derivatives():
    rois, levels = torch.tensor([[0, 1.0, 0.5, 6, 7]]), torch.zeros(1, dtype=torch.long)
    with backend.using("plain"):
        assert torch.autograd.gradgradcheck(
            lambda x: pyramid_roi_align([x], [2], rois, levels, 2).square(),
            torch.randn(1, 1, 4, 4, dtype=torch.float64, requires_grad=True),
        )
