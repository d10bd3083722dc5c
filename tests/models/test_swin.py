import pytest
import timm
import torch
import transformers
from comparing import assert_same_function, scrambled
from mmdet.models.backbones import SwinTransformer as MmdetSwin
from mmdet.models.backbones.swin import swin_converter
from mmseg.models.backbones import SwinTransformer as MmsegSwin
from safetensors.torch import load_file

from densevit import SwinTransformer, create_backbone
from densevit.checkpoints.filling import load_backbone
from densevit.checkpoints.renaming import rename
from densevit.errors import UserError
from densevit.ops import backend

DEPTHS, HEADS = (2, 2, 2, 2), (1, 2, 2, 4)
ARCH = dict(width=8, depths=DEPTHS, heads=HEADS)


def loaded(state, tmp_path, **options):
    torch.save(state, tmp_path / "weights.pth")
    model = SwinTransformer(ARCH, **options).double().eval()
    load_backbone(model, tmp_path / "weights.pth")
    return model


def timm_swin(**options):
    return scrambled(timm.models.SwinTransformer(embed_dim=8, depths=DEPTHS, num_heads=HEADS, **options))


def official(timm_state):
    """The authors' layout differs from timm's in where the merge and the head are stored."""
    merge = (r"layers\.(\d)\.downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample")
    derived = {"layers.0.blocks.1.attn_mask": torch.zeros(64, 49, 49)}
    return rename(timm_state, [merge, (r"^head\.fc", "head")]) | derived


@pytest.mark.parametrize(
    ("arch", "count"),
    [("tiny", 28_288_354), ("small", 49_606_258), ("base", 87_768_224), ("large", 196_532_476)],
)
def test_parameter_count(arch, count):
    with torch.device("meta"):
        model = SwinTransformer(arch, **SwinTransformer.classifier_options)
    assert sum(p.numel() for p in model.parameters()) + 1000 * (model.out_channels[-1] + 1) == count


@pytest.mark.parametrize("name", ["auto", "plain"])
@pytest.mark.parametrize(
    ("host", "size", "window"),
    [(MmdetSwin, (67, 93), 7), (MmdetSwin, (9, 30), 7), (MmsegSwin, (101, 50), 12)],
)
def test_equals_openmmlab(host, size, window, name, tmp_path):
    peer = scrambled(host(embed_dims=8, depths=DEPTHS, num_heads=HEADS, window_size=window))
    with backend.using(name):
        assert_same_function(loaded(peer.state_dict(), tmp_path, window_size=window), peer, size)


def test_position_table_equals_mmdet_and_is_never_dropped(tmp_path):
    peer = scrambled(MmdetSwin(embed_dims=8, depths=DEPTHS, num_heads=HEADS, use_abs_pos_embed=True))
    assert_same_function(loaded(peer.state_dict(), tmp_path, absolute_position=True), peer, (224, 224))
    with pytest.raises(UserError, match="absolute_position=True"):
        loaded(peer.state_dict(), tmp_path)


def test_equals_transformers_in_memory_and_on_disk(tmp_path):
    stages = ["stage1", "stage2", "stage3", "stage4"]
    config = transformers.SwinConfig(embed_dim=8, depths=DEPTHS, num_heads=HEADS, out_features=stages)
    peer = scrambled(transformers.SwinBackbone(config))
    ours = loaded(peer.state_dict(), tmp_path)
    assert_same_function(ours, peer, (67, 93), run_peer=lambda images: peer(images).feature_maps)
    peer.save_pretrained(tmp_path)  # which writes the older names
    from_disk = loaded(load_file(tmp_path / "model.safetensors"), tmp_path)
    torch.testing.assert_close(from_disk.state_dict(), ours.state_dict())


@pytest.mark.parametrize("layout", [dict, official])
def test_classifier_equals_timm(layout, tmp_path):
    peer = timm_swin()
    ours = loaded({"model": layout(peer.state_dict())}, tmp_path, **SwinTransformer.classifier_options)
    assert_same_function(ours, peer, (224, 224), lambda x: [peer.forward_features(x).permute(0, 3, 1, 2)])


def test_official_layout_equals_mmdets_conversion_at_an_odd_size(tmp_path):
    state = official(timm_swin().state_dict())
    peer = MmdetSwin(embed_dims=8, depths=DEPTHS, num_heads=HEADS).double()
    peer.eval()
    peer.load_state_dict(rename(swin_converter(state), [("^backbone.", "")]), strict=False)
    assert_same_function(loaded(state, tmp_path), peer, (75, 61))


def test_classifier_shrinks_its_window_on_small_maps(tmp_path):
    """At 96 pixels the last two maps are 6 and 3 wide, and read the middle of the bias tables."""
    peer, widened = timm_swin(img_size=96, window_size=12), {}
    for key, value in peer.state_dict().items():
        if key.endswith("bias_table"):
            side = int(len(value) ** 0.5)
            value = torch.nn.functional.pad(
                value.view(side, side, -1), [0, 0] + [(23 - side) // 2] * 4, value=9
            )
            value = value.flatten(0, 1)
        widened[key] = value
    ours = loaded(widened, tmp_path, window_size=12, **SwinTransformer.classifier_options)
    images = torch.randn(1, 3, 96, 96, dtype=torch.float64)
    torch.testing.assert_close(ours(images)[0], peer.forward_features(images).permute(0, 3, 1, 2))


def test_weights_for_another_window_are_refused(tmp_path):
    with pytest.raises(UserError, match="another size"):
        loaded(timm_swin().state_dict(), tmp_path, window_size=12)
    with torch.device("meta"):
        assert "window12_384" in SwinTransformer("base", window_size=12).published().source
    with pytest.raises(UserError, match="window_size=7"):
        SwinTransformer(ARCH, window_size=12).published()


@pytest.mark.slow
@torch.no_grad()
def test_real_weights():
    name, images = "swin_tiny_patch4_window7_224.ms_in1k", torch.randn(1, 3, 224, 224)
    ours = create_backbone("swin_tiny", pretrained=True, **SwinTransformer.classifier_options).eval()
    peer = timm.create_model(name, pretrained=True).eval()
    torch.testing.assert_close(peer.head.fc(ours.pooled(images)[0]), peer(images), atol=1e-4, rtol=1e-4)

    name, images = "microsoft/swin-tiny-patch4-window7-224", torch.randn(1, 3, 211, 333)
    peer = transformers.SwinBackbone.from_pretrained(name, out_indices=[1, 2, 3, 4]).eval()
    for source in (True, f"hf:{name}"):
        ours = create_backbone("swin_tiny", pretrained=source).eval()
        torch.testing.assert_close(ours(images), peer(images).feature_maps, atol=1e-3, rtol=1e-3)
