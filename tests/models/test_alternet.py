import pytest
import torch
from comparing import scrambled
from tiny_backbones import TINY
from torch.nn import functional as F

import densevit
from densevit.errors import UserError
from densevit.models.backbones.alternet import WindowAttention


@pytest.mark.parametrize(
    ("classes", "options", "count"),
    [
        (1000, {}, 35_915_038),
        (100, dict(layout=("ccc", "cccA", "cccccA", "cAcA"), stem="cifar", window=4), 33_012_840),
    ],
)
def test_parameter_count(classes, options, count):
    with torch.device("meta"):
        model = densevit.Classifier(dict(type="densevit.AlterNet", arch="resnet50", **options), classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_attention_sits_at_the_end_of_each_stage():
    assert densevit.AlterNet.archs["resnet50"].layout() == ["ccc", "cccA", "cAcAcA", "cAcA"]


@pytest.mark.parametrize("bottleneck", [True, False])
def test_any_layout_builds_and_trains(bottleneck):
    layout = ("cAA", "c", "cAc", "cA")
    model = densevit.AlterNet(
        dict(TINY["alternet"], bottleneck=bottleneck), layout=layout, stem="cifar", window=4
    )
    assert (
        tuple("".join("A" if b.kind == "attention" else "c" for b in stage) for stage in model.stages)
        == layout
    )
    maps = model(torch.randn(2, 3, 16, 18))
    assert [x.shape[1:3] for x in maps] == [(8 * 2**n * (4 if bottleneck else 1), 16 >> n) for n in range(4)]
    sum(x.square().sum() for x in maps).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("size", [(6, 6), (5, 7)])
def test_window_attention_follows_its_formula_and_ignores_padding(size):
    layer, x = scrambled(WindowAttention(4, 6, 2, 8, window=3)), torch.randn(2, 4, *size, dtype=torch.float64)
    for top, left in [(0, 0), (3, (size[1] - 1) // 3 * 3)]:
        window = x[1, :, top : top + 3, left : left + 3]
        places = torch.cartesian_prod(*map(torch.arange, window.shape[1:]))
        offsets = places[None] - places[:, None] + 2
        q, k, v = layer.qkv(window.flatten(1).T).view(-1, 3, 2, 8).permute(1, 2, 0, 3)
        weights = (q @ k.mT / 8**0.5 + layer.relative_position[offsets[..., 0], offsets[..., 1]]).softmax(-1)
        expected = layer.proj((weights @ v).transpose(0, 1).flatten(1)).T
        torch.testing.assert_close(layer(x)[1, :, top : top + 3, left : left + 3].flatten(1), expected)


def test_a_new_shape_takes_its_shortcut_from_the_activated_input():
    block = scrambled(densevit.AlterNet(TINY["alternet"])).stages[1][0]
    torch.nn.init.zeros_(block.branch[-1].weight)
    x = torch.randn(1, 32, 5, 5, dtype=torch.float64)
    torch.testing.assert_close(block(x), F.conv2d(block.norm[0](x).relu(), block.shortcut.weight, stride=2))


@pytest.mark.parametrize(
    ("layout", "message"),
    [(("c", "Ac", "c", "c"), "begin with c"), ("cccc", "4 words"), (("c", "ca", "c", "c"), "c and A")],
)
def test_wrong_layouts_are_named(layout, message):
    with pytest.raises(UserError, match=message):
        densevit.AlterNet(TINY["alternet"], layout=layout)
