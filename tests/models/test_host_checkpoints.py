"""A whole mmdet or mmseg checkpoint computes the same in our matching config."""

import pytest
import torch

from densevit.adapt.backbone_swap import swap_backbone
from densevit.checkpoints.filling import load_model
from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.models.build import build_model

DEPTHS = (2, 2, 2, 2)
SWIN = (
    dict(embed_dims=8, depths=DEPTHS, num_heads=(1, 2, 2, 4)),
    dict(arch=dict(width=8, depths=DEPTHS, heads=(1, 2, 2, 4))),
    [8, 16, 32, 64],
)
PVT_WIDTHS = [8, 16, 40, 64]
PVT_ARCH = dict(depths=DEPTHS, widths=PVT_WIDTHS)
PVT = (dict(embed_dims=8, num_layers=DEPTHS), dict(arch=PVT_ARCH, norm_cfg=dict(eps=1e-6)), PVT_WIDTHS)
PCPVT = (dict(embed_dims=PVT_WIDTHS, depths=DEPTHS), dict(arch=PVT_ARCH, norm_cfg=dict(eps=1e-5)), PVT_WIDTHS)


def build(config, backbone, channels):
    config.model.backbone.update(backbone)
    if "neck" in config.model:
        config.model.neck.in_channels = channels
    else:
        config.model.decode_head.update(in_channels=channels, channels=16)
        config.model.auxiliary_head.update(in_channels=channels[2], channels=16)
    for part in dicts_in(config.model):
        part.update({key: 10 for key in ("nms_pre", "max_per_img", "fc_out_channels") if key in part})
    return build_model(config).eval()


def outputs(model, images):
    features = model.extract_feat(images)
    if hasattr(model, "decode_head"):
        return model.decode_head(features), model.auxiliary_head(features)
    if not hasattr(model, "roi_head"):
        return model.bbox_head(features)
    rois, roi_head = torch.tensor([[0.0, 3, 5, 60, 50]]), model.roi_head
    return (
        model.rpn_head(features),
        roi_head._bbox_forward(features, rois),
        roi_head._mask_forward(features, rois),
    )


@pytest.mark.parametrize(
    ("theirs", "ours", "sizes"),
    [
        ("mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py", "swin_maskrcnn_coco", SWIN),
        (
            "mmseg::swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py",
            "swin_upernet_ade20k",
            SWIN,
        ),
        (
            "mmseg::twins/twins_pcpvt-s_uperhead_8xb4-160k_ade20k-512x512.py",
            "pcpvt_small_upernet_ade20k",
            PCPVT,
        ),
        # mmdet's PVT detectors are RetinaNets, whose matching config `densevit init` writes.
        ("mmdet::pvt/retinanet_pvt-t_fpn_1x_coco.py", "pvt_tiny", PVT),
        ("mmdet::pvt/retinanet_pvtv2-b1_fpn_1x_coco.py", "pvtv2_b1", PVT),
    ],
)
@torch.no_grad()
def test_whole_checkpoint(theirs, ours, sizes, tmp_path):
    host_options, our_options, channels = sizes
    host = build(load_config(theirs), host_options, channels)
    for parameter in host.backbone.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    torch.save(dict(meta={}, state_dict=host.state_dict()), tmp_path / "host.pth")

    config = load_config(ours if ours.endswith(("coco", "ade20k")) else theirs)
    if not config.model.backbone.type.startswith("densevit"):
        swap_backbone(config, ours)
    model = build(config, our_options, channels)
    load_model(model, tmp_path / "host.pth")
    images = torch.randn(1, 3, 67, 93)
    torch.testing.assert_close(outputs(model, images), outputs(host, images), atol=1e-4, rtol=1e-4)
