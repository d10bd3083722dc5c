import pytest
import torch
import torchvision
from comparing import scrambled
from tiny_classifiers import assert_same_classifier
from torch.nn import functional as F

import densevit
from densevit.errors import UserError
from densevit.layers.positions import sincos
from densevit.layers.sasa import SASA, BlockAttention


def count(arch="resnet50", **options):
    with torch.device("meta"):
        model = densevit.Classifier(dict(type="densevit.SASAResNet", arch=arch, **options))
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("arch", "baseline", "attention"),
    [
        ("resnet26", 13_696_552, 10_342_632),
        ("resnet38", 19_626_792, 14_190_632),
        ("resnet50", 25_557_032, 18_038_632),
    ],
)
def test_parameter_counts(arch, baseline, attention):
    assert (count(arch, attention_stages=()), count(arch)) == (baseline, attention)


@pytest.mark.parametrize(
    ("options", "millions"),
    [
        (dict(stem="attention"), 18.0),
        (dict(attention_stages=(1, 2, 3)), 18.1),
        (dict(attention_stages=(2, 3)), 18.5),
        (dict(attention_stages=(3,)), 20.8),
        (dict(attention_stages=(0,)), 25.5),
        (dict(attention_stages=(0, 1)), 25.0),
        (dict(attention_stages=(0, 1, 2)), 22.7),
        (dict(keys=False), 16.7),
    ],
)
def test_ablations_have_the_published_sizes(options, millions):
    assert count(**options) / 1e6 == pytest.approx(millions, abs=0.1)


def test_without_attention_it_is_torchvisions_resnet():
    peer = scrambled(
        torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [2, 1, 1, 1], num_classes=5)
    )
    ours = densevit.Classifier(
        dict(type="densevit.SASAResNet", arch=dict(depths=(2, 1, 1, 1)), attention_stages=()), 5
    )
    assert_same_classifier(ours.double(), peer.train(), size=(37, 45))


@pytest.mark.parametrize(
    "options", [{}, dict(scaled=True), dict(keys=False), dict(position="none"), dict(position="absolute")]
)
def test_layer_follows_its_formula(options):
    layer = scrambled(SASA(4, 8, window=3, heads=2, **options))
    x = torch.randn(1, 4, 5, 6, dtype=torch.float64)
    tokens = x.permute(0, 2, 3, 1)
    placed = tokens + sincos(tokens) if options.get("position") == "absolute" else tokens
    head = slice(4, 8)
    q = layer.query(placed)[0, 2, 3, head] * (0.5 if options.get("scaled") else 1)
    logits = torch.zeros(3, 3, dtype=torch.float64)
    if layer.key is not None:
        logits += layer.key(placed)[0, 1:4, 2:5, head] @ q
    if layer.relative_position is not None:
        rows, columns = layer.relative_position[:, 1]
        logits += (rows @ q[:2])[:, None] + columns @ q[2:]
    expected = logits.flatten().softmax(0) @ layer.value(tokens)[0, 1:4, 2:5, head].flatten(0, 1)
    torch.testing.assert_close(layer(x)[0, head, 2, 3], expected)


def test_shifting_the_input_shifts_the_output():
    layer, x = scrambled(SASA(4, 8, window=3, heads=2)), torch.randn(1, 4, 9, 9, dtype=torch.float64)
    torch.testing.assert_close(layer(x.roll((1, 2), (2, 3)))[..., 2:8, 3:8], layer(x)[..., 1:7, 1:6])


def test_a_stride_averages_and_rounds_odd_sizes_up():
    fine, coarse, x = SASA(4, 4, heads=2), SASA(4, 4, stride=2, heads=2), torch.randn(1, 4, 5, 4)
    coarse.load_state_dict(fine.state_dict())
    torch.testing.assert_close(coarse(x), F.avg_pool2d(F.pad(fine(x), (0, 0, 0, 1), mode="replicate"), 2))


def test_stem_follows_its_formula():
    stem, images = scrambled(BlockAttention(3, 8, "spatial")), torch.randn(1, 3, 8, 11, dtype=torch.float64)
    block, (rows, columns) = images[0, :, 4:, 4:8].permute(1, 2, 0), stem.value.relative_position
    values = []
    for a in range(4):
        for b in range(4):
            shares = (stem.value.mixture @ (rows[a] + columns[b])).softmax(0)
            values.append(
                sum(p * matrix for p, matrix in zip(shares, stem.value.weight, strict=True)) @ block[a, b]
            )
    logits = stem.key(block).flatten(0, 1)[:, 2:4] @ stem.query(block)[1, 2, 2:4]
    assert stem(images).shape == (1, 8, 8, 12)
    torch.testing.assert_close(stem(images)[0, 2:4, 5, 6], logits.softmax(0) @ torch.stack(values)[:, 2:4])


@pytest.mark.parametrize("stem", ["attention", "attention_plain", "attention_conv"])
def test_every_stem_has_stride_four_and_trains(stem):
    model = densevit.SASAResNet(
        dict(depths=(1, 1), heads=2),
        out_indices=(0, 1),
        stem=stem,
        attention_stages=[1],
        width_multiplier=0.125,
    )
    maps = model(torch.randn(2, 3, 21, 30))
    assert [x.shape[1:] for x in maps] == [(32, 6, 8), (64, 3, 4)]
    maps[-1].square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(window=4), "odd"),
        (dict(keys=False, position="none"), "relative"),
        (dict(attention_stages=[4]), "0 to 3"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        count(**options)
