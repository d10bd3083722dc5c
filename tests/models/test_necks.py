import pytest
import torch
from mmseg.models.decode_heads import DMHead, FCNHead
from mmseg.models.necks import Feature2Pyramid

import densevit
from densevit.errors import UserError
from densevit.layers.sasa import SASA

SMALL = dict(channels=4, num_classes=3)


def test_pyramid_equals_mmsegs_but_for_the_norm():
    ours, peer = densevit.Pyramid([6] * 4), Feature2Pyramid(6, [4, 2, 1, 0.5], dict(type="BN"))
    ours.levels[0][1] = peer.upsample_4x[1]
    ours.levels[0].load_state_dict(peer.upsample_4x.state_dict())
    ours.levels[1].load_state_dict(peer.upsample_2x.state_dict())
    maps = tuple(torch.randn(4, 2, 6, 4, 6))
    torch.testing.assert_close(ours(maps), peer(maps))


def test_pyramid_grows_from_one_map_and_rounds_odd_sizes_up():
    levels = densevit.Pyramid([4], in_stride=8, out_strides=(1, 8, 16, 32))([torch.randn(1, 4, 5, 3)])
    assert [level.shape[1:] for level in levels] == [(4, 40, 24), (4, 5, 3), (4, 3, 2), (4, 2, 1)]


def test_pyramid_names_what_does_not_fit():
    with pytest.raises(UserError, match="stride 14 into 4"):
        densevit.Pyramid([4], in_stride=14)
    with pytest.raises(UserError, match="gives 4 maps"):
        densevit.Pyramid([4])([torch.zeros(1, 4, 2, 2)] * 4)


def test_hypercolumns_equal_mmsegs_resize_concat():
    maps = [torch.randn(2, 2 + n, -(-37 // 2**n), -(-20 // 2**n)) for n in range(4)]
    peer = FCNHead(in_channels=[3, 4, 5], in_index=[1, 2, 3], input_transform="resize_concat", **SMALL)
    outputs = densevit.Hypercolumns([[0], [1, 2, 3]])(maps)
    torch.testing.assert_close(outputs, (maps[0], peer._transform_inputs(maps)))
    with pytest.raises(UserError, match="gives 3 maps"):
        densevit.Hypercolumns([[0], [1, 2, 3]])(maps[:3])


def test_dm_head_equals_mmsegs_on_channels_last_maps():
    ours, peer = densevit.DMHead(in_channels=6, **SMALL).eval(), DMHead(in_channels=6, **SMALL).eval()
    ours.to(memory_format=torch.channels_last).load_state_dict(peer.state_dict())
    x = torch.randn(2, 6, 9, 7)
    torch.testing.assert_close(ours([x.contiguous(memory_format=torch.channels_last)]), peer([x]))


def test_attention_fpn_equals_mmdets_with_attention_for_convolutions():
    from mmdet.models import FPN

    ours = densevit.AttentionFPN([2, 4, 6, 8], 4, window=3, heads=2)
    peer = FPN([2, 4, 6, 8], 4, 5, start_level=1, add_extra_convs="on_output")
    peer.lateral_convs, peer.fpn_convs = ours.laterals, ours.outputs
    maps = [torch.randn(1, 2 + 2 * n, -(-37 // 2**n), -(-20 // 2**n)) for n in range(4)]
    torch.testing.assert_close(ours(maps), peer(maps))
    assert [level.shape[2:] for level in ours(maps)] == [(19, 10), (10, 5), (5, 3), (3, 2), (2, 1)]


def test_attention_head_has_no_spatial_convolution_and_starts_at_the_class_prior():
    from mmengine.registry import DefaultScope

    with DefaultScope.overwrite_default_scope("mmdet"):
        head = densevit.AttentionRetinaHead(num_classes=3, in_channels=32, feat_channels=32)
    head.init_weights()
    layers = [module for module in head.modules() if isinstance(module, SASA)]
    assert [layer.value.weight.std().item() for layer in layers] == pytest.approx([0.01] * 8, rel=0.1)
    assert {module.kernel_size for module in head.modules() if isinstance(module, torch.nn.Conv2d)} == {
        (1, 1)
    }
    scores, boxes = head([torch.randn(1, 32, 5, 4)])
    torch.testing.assert_close(scores[0].sigmoid(), torch.full((1, 27, 5, 4), 0.01), atol=1e-4, rtol=0)
    assert boxes[0].shape == (1, 36, 5, 4)
