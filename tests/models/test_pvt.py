import pytest
import timm
import torch
from comparing import assert_same_function, scrambled
from mmdet.models.backbones import PyramidVisionTransformer, PyramidVisionTransformerV2
from mmdet.models.backbones.pvt import pvt_convert
from mmseg.models.backbones import PCPVT as MmsegPCPVT

from densevit import PCPVT, PVT, PVTv2
from densevit.checkpoints.filling import load_backbone
from densevit.checkpoints.renaming import rename
from densevit.models.backbones import catalogue
from densevit.ops import backend

DEPTHS, WIDTHS, HEADS, RATIOS = (2, 1, 2, 2), (8, 16, 40, 64), (1, 2, 5, 8), (8, 8, 4, 4)
ARCH = dict(depths=DEPTHS, widths=WIDTHS)
MMDET_NORM = dict(type="LN", eps=1e-6)

COUNTS = dict(
    pvt_tiny=13_229_288,
    pvt_small=24_485_864,
    pvt_medium=44_208_104,
    pvt_large=61_369_320,
    pvtv2_b0=3_666_760,
    pvtv2_b1=14_009_000,
    pvtv2_b2_linear=22_553_512,
    pvtv2_b2=25_362_856,
    pvtv2_b3=45_238_696,
    pvtv2_b4=62_556_072,
    pvtv2_b5=81_956_008,
    pcpvt_small=24_106_216,
    pcpvt_base=43_828_456,
    pcpvt_large=60_989_672,
)


def loaded(model, state, tmp_path):
    torch.save(state, tmp_path / "weights.pth")
    load_backbone(model.double(), tmp_path / "weights.pth")
    return model.eval()


def timm_v2(**options):
    sizes = dict(depths=DEPTHS, embed_dims=WIDTHS, num_heads=HEADS, mlp_ratios=RATIOS)
    return scrambled(timm.models.PyramidVisionTransformerV2(**sizes, **options))


def timm_twins():
    sizes = dict(depths=DEPTHS, embed_dims=WIDTHS, num_heads=HEADS, mlp_ratios=RATIOS)
    return scrambled(timm.models.Twins(**sizes))


def official_v2(timm_state):
    def from_one(name):
        return lambda match: f"{name}{int(match[1]) + 1}"

    return rename(
        timm_state,
        [
            (r"^patch_embed", "patch_embed1"),
            (r"^stages\.(\d)\.downsample", from_one("patch_embed")),
            (r"^stages\.(\d)\.blocks", from_one("block")),
            (r"^stages\.(\d)\.norm", from_one("norm")),
            ("dwconv", "dwconv.dwconv"),
        ],
    )


def official_v1():
    """The official PVT is PVTv2's layout without convolutions in the MLPs, with tables and a class token."""
    state = rename(official_v2(timm_v2().state_dict()), [(r"dwconv|^norm[123]", None), ("^norm4", "norm")])
    for stage, (channels, width) in enumerate(zip((3, *WIDTHS), WIDTHS, strict=False), 1):
        patch = 4 if stage == 1 else 2
        state[f"patch_embed{stage}.proj.weight"] = 0.2 * torch.randn(width, channels, patch, patch).double()
        state[f"pos_embed{stage}"] = torch.randn(1, (112 >> stage) ** 2 + (stage == 4), width).double()
    return state | {"cls_token": torch.randn(1, 1, WIDTHS[-1]).double()}


@pytest.mark.parametrize(("name", "count"), COUNTS.items())
def test_parameter_count(name, count):
    family, arch = catalogue()[name]
    with torch.device("meta"):
        model = family(arch, **family.classifier_options)
    assert sum(p.numel() for p in model.parameters()) + 1000 * (model.out_channels[-1] + 1) == count


@pytest.mark.parametrize("size", [(67, 93), (64, 128)])
@pytest.mark.parametrize(
    ("family", "host"), [(PVT, PyramidVisionTransformer), (PVTv2, PyramidVisionTransformerV2)]
)
def test_equals_mmdet(family, host, size, tmp_path):
    peer = scrambled(host(embed_dims=8, num_layers=DEPTHS))
    assert_same_function(loaded(family(ARCH, norm_cfg=MMDET_NORM), peer.state_dict(), tmp_path), peer, size)


@pytest.mark.parametrize("size", [(67, 93), (448, 448)])  # the official code mistakes a table at 448
def test_official_v1_layout_equals_mmdets_conversion(size, tmp_path):
    state, peer = official_v1(), scrambled(PyramidVisionTransformer(embed_dims=8, num_layers=DEPTHS))
    peer.load_state_dict(pvt_convert(state))
    ours, images = loaded(PVT(ARCH, norm_cfg=MMDET_NORM), state, tmp_path), torch.randn(1, 3, *size).double()
    with torch.no_grad():
        torch.testing.assert_close(ours(images), tuple(peer(images)))


def test_v1_classifies_by_its_class_token(tmp_path):
    state, peer = official_v1(), scrambled(PyramidVisionTransformer(embed_dims=8, num_layers=DEPTHS))
    peer.load_state_dict(pvt_convert(state))
    images = torch.randn(2, 3, 224, 224).double()
    embed, (_, *blocks), _ = peer.layers[3]
    tokens = torch.cat([state["cls_token"].expand(2, -1, -1), embed(peer(images)[2])[0]], 1)
    tokens = tokens + state["pos_embed4"]
    for block in blocks:
        tokens = block(tokens, (1, 50))
    expected = torch.layer_norm(tokens[:, 0], [64], state["norm.weight"], state["norm.bias"], 1e-6)
    ours = loaded(PVT(ARCH, norm_cfg=MMDET_NORM, **PVT.classifier_options), state, tmp_path)
    torch.testing.assert_close(ours.pooled(images)[0], expected)


@pytest.mark.parametrize("name", ["auto", "plain"])
@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("layout", [dict, official_v2])
def test_v2_equals_timm(layout, linear, name, tmp_path):
    peer = timm_v2(linear=linear)
    ours = loaded(PVTv2(dict(ARCH, linear=linear)), layout(peer.state_dict()), tmp_path)
    with backend.using(name):
        assert_same_function(ours, peer, (67, 93), lambda x: peer.forward_intermediates(x)[1])


def test_pcpvt_equals_timm_whose_layout_is_the_official_one(tmp_path):
    peer = timm_twins()
    ours = loaded(PCPVT(ARCH), peer.state_dict(), tmp_path)
    assert_same_function(ours, peer, (67, 93), lambda x: peer.forward_intermediates(x)[1])
    ours = loaded(PCPVT(ARCH, **PCPVT.classifier_options), peer.state_dict(), tmp_path)
    assert_same_function(ours, peer, (64, 64), lambda x: [peer.forward_features(x).mean(1)], ours.pooled)


def test_pcpvt_equals_mmseg(tmp_path):
    peer = MmsegPCPVT(embed_dims=WIDTHS, num_heads=HEADS, mlp_ratios=RATIOS, depths=DEPTHS, qkv_bias=True)
    ours = PCPVT(ARCH, norm_cfg=dict(type="LN", eps=1e-5), pad_patches=True)
    assert_same_function(loaded(ours, scrambled(peer).state_dict(), tmp_path), peer, (67, 93))
