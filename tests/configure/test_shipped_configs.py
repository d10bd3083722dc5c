"""Every shipped config builds, has the published size, and is in the model zoo."""

import functools
import re
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path

import pytest

from densevit.adapt.probing import build_on_meta
from densevit.configure.loading import load_config, shipped_configs
from densevit.tasks import task_of

# Millions of trainable parameters, as each paper rounds them. A 3x config has the size of its 1x config.
PUBLISHED = {
    # MPViT-T's published 28 and 17 are left out: both are 2 above its backbone plus the same heads.
    "mpvit_xsmall_maskrcnn_coco": "30",
    "mpvit_maskrcnn_coco": "43",
    "mpvit_small_maskrcnn_3x_coco": "43",
    "mpvit_base_maskrcnn_coco": "95",
    "mpvit_xsmall_retinanet_coco": "20",
    "mpvit_small_retinanet_coco": "32",
    "mpvit_base_retinanet_coco": "85",
    "mpvit_upernet_ade20k": "52",
    "mpvit_base_upernet_ade20k": "105",
    "swin_maskrcnn_coco": "48",
    "swin_tiny_maskrcnn_3x_coco": "48",
    "swin_small_maskrcnn_3x_coco": "69",
    "swin_upernet_ade20k": "60",
    "swin_small_upernet_ade20k": "81",
    "swin_base_upernet_ade20k": "121",
    "swin_large_upernet_ade20k": "234",
    "pvt_tiny_maskrcnn_coco": "32.9",
    "pvt_small_maskrcnn_coco": "44.1",
    "pvt_medium_maskrcnn_coco": "63.9",
    "pvt_large_maskrcnn_coco": "81.0",
    "pvtv2_b0_maskrcnn_coco": "23.5",
    "pvtv2_b1_maskrcnn_coco": "33.7",
    "pvtv2_b2_linear_maskrcnn_coco": "42.2",
    "pvt_maskrcnn_coco": "45.0",
    "pvtv2_b3_maskrcnn_coco": "64.9",
    "pvtv2_b4_maskrcnn_coco": "82.2",
    "pvtv2_b5_maskrcnn_coco": "101.6",
    "pcpvt_small_upernet_ade20k": "54.6",
    "pcpvt_base_upernet_ade20k": "74.3",
    "pcpvt_large_upernet_ade20k": "91.5",
    "detr_r50_coco": "41",
    "detr_r50_dc5_coco": "41",
}
CLASSIFIER = 513_000  # Twins' totals for UperNet are ours plus exactly an ImageNet head


@functools.cache
def zoo():
    """The page's parameter count for each config in its tables."""
    page = (Path(__file__).parents[2] / "docs" / "model-zoo.md").read_text(encoding="utf-8")
    return dict(re.findall(r"^\| `(\w+)` \|[^|]*\| ([\d.]+) \|", page, re.MULTILINE))


@pytest.mark.parametrize("name", shipped_configs())
def test_builds_with_the_published_size(name):
    config = load_config(name)
    model = build_on_meta(config.model, config.default_scope)
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    assert count > 0
    if task_of(config).name != "classification" and name != "demo":
        assert zoo()[name] == f"{count / 1e6:.1f}"
    if published := PUBLISHED.get(name) or PUBLISHED.get(name.replace("_3x", "")):
        count += CLASSIFIER * name.startswith("pcpvt")
        # Rounded from the two decimals that mmdet prints: PVTv2-B0's 23.45 is published as 23.5.
        printed = Decimal(f"{count / 1e6:.2f}")
        assert printed.quantize(Decimal(published), ROUND_HALF_UP) == Decimal(published)


def test_no_figure_is_for_a_config_that_has_gone():
    assert {*PUBLISHED, *zoo()} <= set(shipped_configs())
