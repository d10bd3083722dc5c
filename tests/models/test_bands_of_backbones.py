"""Backbones for other bands than three, started from weights for three."""

import pytest
import torch
from mmengine.model import BaseModule, ImgDataPreprocessor
from mmengine.registry import MODELS, DefaultScope
from tiny_backbones import TINY, tiny

from densevit.checkpoints.bands import bands_of
from densevit.checkpoints.filling import load_backbone, load_model
from densevit.engine.training.starting import initialise
from densevit.errors import UserError
from densevit.models.backbones import create_backbone
from densevit.models.backbones.resnet import STEMS


def repeated(images, bands):
    return images[:, torch.arange(bands) % 3]


@pytest.mark.parametrize("family", TINY)
@pytest.mark.parametrize("bands", [2, 7])
def test_bands_that_repeat_the_colours_give_the_same_features(tmp_path, family, bands):
    colour, wide = tiny(family).eval(), tiny(family, in_channels=bands).eval()
    torch.save(colour.state_dict(prefix="backbone."), tmp_path / "rgb.pth")
    load_backbone(wide, tmp_path / "rgb.pth")
    images = torch.randn(1, 3, 64, 96)
    if bands == 2:
        images[:, 2] = images[:, :2].mean(1)
    assert (bands_of(colour), bands_of(wide)) == (3, bands)
    with torch.no_grad():
        torch.testing.assert_close(wide(repeated(images, bands)), colour(images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("stem", [name for name in STEMS if STEMS[name]])
def test_an_attention_stem_takes_bands(stem):
    wide = tiny("sasa", in_channels=5, stem=stem)
    assert bands_of(wide) == 5 and wide(torch.randn(2, 5, 64, 64))[0].shape[2:] == (16, 16)


@pytest.mark.parametrize(
    ("options", "bands"),
    [
        (dict(type="mmdet.CSPDarknet", widen_factor=0.125), 3),
        (dict(type="mmseg.ResNetV1c", depth=18, in_channels=6), 6),
        (dict(type="mmseg.MixVisionTransformer", num_layers=[1] * 4, in_channels=5), 5),
        (dict(type="mmseg.UNet", base_channels=4, in_channels=1), 1),
    ],
)
def test_a_stock_backbones_bands_are_found(options, bands):
    with DefaultScope.overwrite_default_scope(options["type"].partition(".")[0]):
        assert bands_of(torch.nn.ModuleDict(dict(backbone=MODELS.build(options)))) == bands


def test_a_stock_backbone_is_spread_too_and_the_mean_is_shared(tmp_path):
    options = dict(type="mmseg.ResNet", depth=18, base_channels=4, stem_channels=4)
    colour, model = MODELS.build(options), BaseModule()
    colour.eval()
    stated = dict(normalisation=dict(mean=[90, 100, 110], std=[50, 60, 70]))
    torch.save(dict(state_dict=colour.state_dict(), meta=stated), tmp_path / "rgb.pth")
    start = dict(type="Pretrained", checkpoint=str(tmp_path / "rgb.pth"))
    model.data_preprocessor = ImgDataPreprocessor([0], [1])
    model.backbone = MODELS.build(dict(options, in_channels=4, init_cfg=start))
    initialise(model, None)
    model.eval()
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(model.backbone(repeated(images, 4)), colour(images), rtol=1e-3, atol=1e-3)
    assert (model.data_preprocessor.mean.item(), model.data_preprocessor.std.item()) == (100, 60)
    with pytest.raises(UserError, match="differ in shape"):  # trained weights are never adapted
        load_model(model.backbone, tmp_path / "rgb.pth")


@pytest.mark.slow
def test_published_swin_keeps_its_features():
    colour, wide = (create_backbone("swin_tiny", pretrained=True, in_channels=n).eval() for n in (3, 8))
    images = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        torch.testing.assert_close(wide(repeated(images, 8)), colour(images), rtol=1e-3, atol=1e-2)
