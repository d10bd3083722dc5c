import math

import pytest
import timm
import torch
import transformers
from comparing import assert_same_function, scrambled
from mmseg.models import VisionTransformer
from safetensors.torch import load_file
from timm.models.deit import VisionTransformerDistilled
from tiny_classifiers import assert_same_classifier

import densevit
from densevit.errors import UserError
from densevit.layers.positions import sincos
from densevit.layers.token_attention import RelativeAttention

ARCH = dict(width=16, depth=4, heads=2, patch=8)
TIMM = dict(img_size=32, patch_size=8, embed_dim=16, depth=4, num_classes=5)


def classifier(family="ViT", arch=ARCH, num_classes=5, **options):
    return densevit.Classifier(dict(type=f"densevit.{family}", arch=arch, **options), num_classes)


def small(family="ViT", **options):
    return scrambled(classifier(family, image_size=32, **options))


@pytest.mark.parametrize(
    ("family", "arch", "options", "count"),
    [
        ("ViT", "tiny", {}, 5_717_416),
        ("ViT", "small", {}, 22_050_664),
        ("ViT", "base", {}, 86_567_656),
        ("ViT", "base32", {}, 88_224_232),
        ("ViT", "large", {}, 304_326_632),
        ("ViT", "huge", {}, 632_045_800),
        ("ViT", "tiny", dict(distillation_token=True), 5_910_800),
        ("DeiT", "small_distilled", {}, 22_436_432),
        ("DeiT", "base_distilled", {}, 87_338_192),
        ("ViT", "tiny", dict(position="conditional"), 5_681_512),
        ("CPVT", "tiny", {}, 5_689_192),
        ("CPVT", "tiny", dict(pool="mean"), 5_689_000),
        ("CPVT", "small", dict(peg_positions=[0]), 21_978_856),
        ("CPVT", "small", {}, 21_994_216),
        ("CPVT", "small", dict(pool="mean"), 21_993_832),
        ("CPVT", "base", dict(peg_positions=[0]), 86_424_040),
        ("CPVT", "base", {}, 86_454_760),
        ("CPVT", "base", dict(pool="mean"), 86_453_992),
        ("MLPMixer", "small", {}, 18_528_264),
        ("MLPMixer", "small32", {}, 19_104_624),
        ("MLPMixer", "base", {}, 59_880_472),
        ("MLPMixer", "base32", {}, 60_293_428),
        ("MLPMixer", "large", {}, 208_196_168),
    ],
)
def test_parameter_count(family, arch, options, count):
    with torch.device("meta"):
        model = classifier(family, arch, 1000, **options)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize(
    ("pool", "options"),
    [
        ("token", {}),
        ("mean", dict(class_token=False, global_pool="avg", fc_norm=False)),
        ("mean_then_norm", dict(class_token=False, global_pool="avg")),
    ],
)
def test_vit_equals_timm(pool, options):
    peer = scrambled(timm.models.VisionTransformer(num_heads=2, **TIMM, **options))
    assert_same_classifier(small(pool=pool), peer)


def test_distilled_deit_equals_timm():
    peer = scrambled(VisionTransformerDistilled(num_heads=2, **TIMM))
    assert_same_classifier(small("DeiT", distillation_token=True), peer)


def test_mixer_equals_timm():
    peer = scrambled(
        timm.models.MlpMixer(img_size=32, patch_size=8, embed_dim=16, num_blocks=4, num_classes=5)
    )
    assert_same_classifier(
        scrambled(classifier("MLPMixer", dict(width=16, depth=4, patch=8), image_size=32)), peer
    )


@pytest.mark.parametrize("name", ["ViTForImageClassification", "DeiTForImageClassificationWithTeacher"])
def test_equals_transformers_from_its_file_and_at_another_size(name, tmp_path):
    kind = getattr(transformers, name)
    sizes = dict(hidden_size=16, num_hidden_layers=4, num_attention_heads=2, intermediate_size=64)
    peer = scrambled(kind(kind.config_class(image_size=32, patch_size=8, num_labels=5, **sizes)))
    peer.save_pretrained(tmp_path)
    ours = small(distillation_token="DeiT" in name, norm_cfg=dict(type="LN", eps=1e-12))
    state = load_file(tmp_path / "model.safetensors")
    assert_same_classifier(
        ours, peer, state, (24, 56), lambda x: peer(x, interpolate_pos_encoding=True).logits
    )


def test_dense_outputs_equal_mmseg_at_an_odd_size():
    peer = scrambled(
        VisionTransformer(
            32,
            8,
            embed_dims=16,
            num_layers=8,
            num_heads=2,
            out_indices=(1, 3, 5, 7),
            patch_bias=True,
            norm_cfg=dict(type="LN", eps=1e-6),
        )
    )
    ours = densevit.ViT(dict(ARCH, depth=8), image_size=32).double().eval()
    ours.load_state_dict(peer.state_dict())
    assert_same_function(ours, peer, (37, 50))


def test_table_is_resized_on_loading_as_in_the_forward_pass():
    trained, larger = (scrambled(densevit.ViT(ARCH, image_size=size)) for size in (32, (48, 64)))
    larger.load_state_dict(trained.state_dict())
    images = torch.randn(1, 3, 48, 64, dtype=torch.float64)
    torch.testing.assert_close(larger(images), trained(images))


def test_distilled_weights_do_not_fit_a_plain_model():
    with pytest.raises(UserError, match="another size"):
        densevit.DeiT(ARCH).load_state_dict(densevit.DeiT(ARCH, distillation_token=True).state_dict())


@pytest.mark.parametrize("position", ["none", "learned", "sincos", "relative", "conditional"])
def test_only_a_model_without_positions_ignores_the_order_of_patches(position):
    model, images = small(position=position), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    shuffled = images.unflatten(2, (4, 8))[:, :, [2, 0, 3, 1]].flatten(2, 3)
    assert torch.allclose(model(images), model(shuffled)) == (position == "none")


@pytest.mark.parametrize("padding", ["circular", "zeros"])
def test_only_zero_padding_tells_a_peg_where_it_is(padding):
    model, images = (
        small("CPVT", pool="mean", peg_padding=padding),
        torch.randn(2, 3, 32, 40, dtype=torch.float64),
    )
    assert torch.allclose(model(images), model(images.roll((8, 16), (2, 3)))) == (padding == "circular")


def test_pegs_follow_their_blocks_and_pass_the_class_token_by():
    model = scrambled(densevit.CPVT(ARCH, peg_positions=[-1, 1], peg_count=2, peg_kernel=5, peg_frozen=True))
    patches = torch.randn(2, 3, 4, 16, dtype=torch.float64)

    def pegs(x, name):
        grid = x[:, 1:].mT.unflatten(2, (3, 4))
        for peg in model.pegs[name]:
            grid = grid + torch.nn.functional.conv2d(grid, *peg.parameters(), padding=2, groups=16)
        return torch.cat([x[:, :1], grid.flatten(2).mT], 1)

    x = pegs(torch.cat([model.cls_token.expand(2, 1, 16), patches.flatten(1, 2)], 1), "-1")
    x = pegs(model.blocks[1](model.blocks[0](x, (3, 4)), (3, 4)), "1")
    torch.testing.assert_close(list(model.stage_tokens(patches))[1], x)
    assert [parameter.requires_grad for parameter in model.pegs.parameters()] == [False] * 8


def test_sincos_follows_its_formula():
    table = sincos(torch.zeros(1, 3, 5, 8))
    expected = [
        f(place * 10000 ** (-4 * i / 8)) for place in (2, 4) for i in (0, 1) for f in (math.sin, math.cos)
    ]
    torch.testing.assert_close(table[2, 4], torch.tensor(expected))


@pytest.mark.parametrize("values", [True, False])
def test_relative_attention_follows_its_formula(values):
    layer, (height, width) = scrambled(RelativeAttention(8, 2, True, 0.0, values)), (2, 11)
    q, k, v = torch.randn(3, 1, 1 + height * width, 2, 4, dtype=torch.float64)
    vectors = torch.zeros(2, q.shape[1], q.shape[1], 4, dtype=torch.float64)
    for i in range(height * width):
        for j in range(height * width):
            offsets = [j // width - i // width, j % width - i % width]
            halves = [
                layer.relative_position[:, axis, min(max(n, -8), 8) + 8] for axis, n in enumerate(offsets)
            ]
            vectors[: 1 + values, 1 + i, 1 + j] = torch.cat(halves, 1)
    logits = torch.einsum("ihd,ijhd->ijh", q[0], k + vectors[0, :, :, None]) / 2
    expected = torch.einsum("ijh,ijhd->ihd", logits.softmax(1), v + vectors[1, :, :, None])
    torch.testing.assert_close(layer.attend(q, k, v, (height, width))[0], expected)


@pytest.mark.parametrize("masked", [True, False])
def test_a_masked_window_over_the_whole_grid_is_global_attention(masked):
    everywhere, local = small(pool="mean"), small(pool="mean", window=7, window_masked=masked)
    local.load_state_dict(everywhere.state_dict())
    images = torch.randn(2, 3, 32, 24, dtype=torch.float64)
    assert torch.allclose(local(images), everywhere(images)) == masked


def test_dropout_acts_in_training_only():
    model, images = small(dropout=0.5), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    assert torch.equal(model(images), model(images))
    assert not torch.equal(model.train()(images), model(images))


def test_mixer_names_its_input_size():
    with pytest.raises(UserError, match=r"32x48 .* not 32x40"):
        densevit.MLPMixer(dict(width=8, depth=4, patch=8), image_size=(32, 48))(torch.zeros(1, 3, 32, 40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(position="sin-cos"), "Did you mean sincos"),
        (dict(pool="avg"), "Unknown pool"),
        (dict(window=5), "pool='mean'"),
        (dict(window=4, pool="mean"), "odd"),
        (dict(peg_positions=[4]), "from -1 to 3"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        densevit.ViT(ARCH, **options)
