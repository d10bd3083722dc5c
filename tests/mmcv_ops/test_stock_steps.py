"""mmdet's own configs train and predict on the supplied operations."""

import collections
import sys
from unittest import mock

import pytest
import torch
from stock_steps import BACKBONE, WAYS, batch, shrink, stock_names, survey, take_step

from densevit.adapt.backbone_swap import swap_backbone
from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.models.build import scope_of

# A config, the module of mmcv that calls the extension, and its calls in training and in prediction.
USERS = [
    (
        "reppoints/reppoints-moment_r50_fpn_1x_coco.py",
        "deform_conv",
        "deform_conv_backward_input",
        "deform_conv_forward",
    ),
    (
        "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
        "modulated_deform_conv",
        "modulated_deform_conv_backward",
        "modulated_deform_conv_forward",
    ),
    ("carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py", "carafe", "carafe_backward", "carafe_forward"),
    (
        "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py",
        "deform_roi_pool",
        "deform_roi_pool_backward",
        "deform_roi_pool_forward",
    ),
    ("faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py", "nms", "nms", "softnms"),
    ("pisa/faster-rcnn_r50_fpn_pisa_1x_coco.py", "nms", "nms_match", "nms"),
    ("guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py", "masked_conv", None, "masked_col2im_forward"),
]


@pytest.mark.parametrize(
    ("name", "caller", "trains", "predicts"), USERS, ids=[user[0].split("/")[0] for user in USERS]
)
def test_a_user_of_each_operation_trains_and_predicts(name, caller, trains, predicts):
    config = load_config(f"mmdet::{name}")
    swap_backbone(config, BACKBONE)
    shrink(config)
    for part in dicts_in(config.model):  # so that an untrained model finds something
        part.update(dict.fromkeys({"score_thr", "loc_filter_thr"} & part.keys(), 0))
        if part.get("type") == "ScoreHLRSampler":
            part.score_thr = 0
    spy = mock.Mock(wraps=sys.modules["mmcv._ext"])
    with mock.patch.object(sys.modules[f"mmcv.ops.{caller}"], "ext_module", spy):
        model = take_step(config)
        assert trains is None or getattr(spy, trains).called
        spy.reset_mock()
        with scope_of(config), torch.no_grad():
            first = {key: values[:1] for key, values in batch(config, 64).items()}
            found = model.eval().test_step(first)[0].pred_instances
    assert getattr(spy, predicts).called
    assert len(found) and found.bboxes.isfinite().all() and found.scores.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "strong_baselines/mask-rcnn_r50_fpn_rpn-2conv_4conv1fc_syncbn-all_lsj-100e_coco.py",  # MMSyncBN
        "gn+ws/faster-rcnn_r50_fpn_gn-ws-all_1x_coco.py",  # it views its weights as NCHW
        "detectors/cascade-rcnn_r50-rfp_1x_coco.py",  # its neck holds a ResNet
        "faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco.py",  # and its head a ResNet's last stage
        "rtmdet/rtmdet_l_swin_b_p6_4xb16-100e_coco.py",  # GroupNorm, and a level at stride 64
        "centripetalnet/centripetalnet_hourglass104_16xb6-crop511-210e-mstest_coco.py",  # it reads two stacks
        "efficientnet/retinanet_effb3_fpn_8xb4-crop896-1x_coco.py",  # its head shares weights between levels
    ],
    ids=lambda name: name.split("/")[0],
)
def test_unusual_configs_take_a_step(name):
    config = load_config(f"mmdet::{name}")
    swap_backbone(config, BACKBONE)
    shrink(config)
    assert type(take_step(config).backbone).__module__.startswith("densevit")


@pytest.mark.slow
def test_nine_in_ten_stock_configs_take_a_step(tmp_path):
    """The counts in docs/openmmlab.md come from this test: run it with -s."""
    results, names = survey(tmp_path / "steps.jsonl"), stock_names()
    for way in WAYS:
        causes = collections.Counter(results[way].values())
        print(f"{way}: {causes['']} of {len(names)} took a step")
        print(*(f"{count:5} {cause}" for cause, count in causes.most_common() if cause), sep="\n")
    for way in WAYS:
        assert not [error for error in results[way].values() if "compiled operation" in error]
        assert sum(not error for error in results[way].values()) >= 0.9 * len(names)
