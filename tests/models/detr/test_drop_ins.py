"""Our parts in mmdet's Deformable DETR, DINO and Mask2Former, against mmdet's own."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from mmdet.structures.mask import BitmapMasks
from tiny_detr import batch, build, same_points, total

from densevit.adapt.head_swap import swap_head
from densevit.benchmark.synchronisations import count_synchronisations
from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.engine.compilation import compiled_parts
from densevit.engine.hardware.precision import precision_for

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

DINO = "dino/dino-4scale_r50_8xb2-12e_coco.py"
DEFORMABLE = "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py"
TWO_STAGE = "deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco.py"
MASK2FORMER = "mask2former/mask2former_r50_8xb2-lsj-50e_coco.py"
TINY = dict(
    num_layers=2, num_queries=6, feedforward_channels=16, max_per_img=6, num_dn_queries=14, num_points=50
)
PADDED, EQUAL = ((97, 130), (120, 75)), ((96, 128),) * 2


def tiny(name, **options):
    model = load_config(f"mmdet::{name}", {f"model.{key}": value for key, value in options.items()}).model
    for part in dicts_in(model):
        part.update({key: value for key, value in TINY.items() if key in part and "num_levels" not in part})
        part.update({key: 0.0 for key in ("dropout", "ffn_drop") if key in part})
    model.backbone.update(base_channels=2, init_cfg=None)
    reader = model.get("neck") or model.panoptic_head
    reader.in_channels = [channels // 32 for channels in reader.in_channels]
    return model


def pair(name, **options):
    """Ours and mmdet's, with the same weights."""
    config = tiny(name, **options)
    theirs = build(deepcopy(config))
    theirs.init_weights()
    for parameter in theirs.parameters():  # at first, samples lie on cells' centres, where gradients jump
        parameter.data += 0.02 * torch.randn_like(parameter)
    assert "densevit." in swap_head(config, "mmdet")[0]
    ours = build(config)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def labelled(sizes, objects):
    images, samples = batch(sizes, objects)
    for sample, count in zip(samples, objects, strict=True):
        cells = np.random.default_rng(count).random((count, 6, 8)) < 0.3
        sample.gt_instances.masks = BitmapMasks(cells.repeat(5, 1).repeat(5, 2), 30, 40)
    return images, samples


@pytest.mark.parametrize(
    ("name", "sizes", "objects"),
    [
        (DINO, PADDED, (3, 8)),
        (DINO, EQUAL, (0, 3)),
        (DINO, EQUAL, (0, 0)),
        (DEFORMABLE, PADDED, (3, 8)),
        (TWO_STAGE, EQUAL, (8, 2)),
        (MASK2FORMER, EQUAL, (3, 0, 8)),
        (MASK2FORMER, EQUAL, (0, 0)),
    ],
)
def test_losses_and_gradients_equal_mmdets(name, sizes, objects, monkeypatch):
    models, inputs = pair(name), labelled((sizes * 2)[: len(objects)], objects)
    if name == MASK2FORMER:
        monkeypatch.setattr(torch, "rand", same_points)
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(model.loss(*inputs))
        total(results[-1]).sum().backward()
    ours, theirs = results
    torch.testing.assert_close(total(ours), total(theirs).sum(), rtol=1e-5, atol=0)
    shared = [key for key in ours if key in theirs]
    assert len(shared) >= 3
    torch.testing.assert_close({key: ours[key] for key in shared}, {key: theirs[key].sum() for key in shared})
    for (key, own), other in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
        assert (own.grad is None) == (other.grad is None), key
        if own.grad is not None:
            assert (own.grad - other.grad).norm() <= 2e-3 * other.grad.norm() + 1e-5, key


@pytest.mark.parametrize("name", [DINO, DEFORMABLE, MASK2FORMER])
def test_outputs_equal_mmdets_and_bfloat16_keeps_positions(name):
    (ours, theirs), inputs = pair(name), batch()
    with torch.no_grad():
        if name == MASK2FORMER:
            outputs = [
                model.panoptic_head.predict(model.extract_feat(inputs[0]), inputs[1])
                for model in (ours, theirs)
            ]
        else:
            outputs = [model.eval()(*inputs, mode="tensor") for model in (ours, theirs)]
            with torch.autocast("cpu"):
                boxes = ours(*inputs, mode="tensor")[1]
            assert boxes.dtype == torch.float32 and (boxes != boxes.bfloat16()).any()
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    assert precision_for(ours, {}, "mixed", torch.device("cpu"), True) == "bf16"


@pytest.mark.parametrize(("name", "sizes"), [(DINO, PADDED), (TWO_STAGE, EQUAL)])
def test_the_host_waits_once(name, sizes):
    (model, _), inputs = pair(name), batch(sizes)
    waits = count_synchronisations(lambda: total(model.loss(*inputs)).backward())
    assert waits.total() == 1, waits


def test_an_image_with_fewer_cells_than_queries_trains():
    config = tiny(DINO)
    config.num_queries = 40
    swap_head(config, "mmdet")
    model = build(config)
    model.init_weights()
    assert total(model.loss(*batch(((33, 20), (30, 24))))).isfinite()


@pytest.mark.slow
def test_the_layers_trace_whole_for_any_image_size():
    (ours, theirs), options = pair(DINO), dict(fullgraph=True, dynamic=True, backend="eager")
    for part, method in compiled_parts(ours):
        setattr(part, method, torch.compile(getattr(part, method), **options))
    for sizes, stance in (
        (((197, 330), (220, 175)), "default"),
        (((300, 140), (170, 290)), "fail_on_recompile"),
    ):
        inputs = batch(sizes)
        with torch.compiler.set_stance(stance):
            outputs = [model.eval()(*inputs, mode="tensor") for model in (ours, theirs)]
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (DINO, "bbox_head.loss_cls", dict(_delete_=True, type="QualityFocalLoss")),
        (DEFORMABLE, "bbox_head.loss_iou.type", "DIoULoss"),
        (MASK2FORMER, "panoptic_head.loss_dice.naive_dice", False),
    ],
)
def test_a_config_with_another_loss_keeps_mmdets_head(name, key, value):
    config = tiny(name, **{key: value})
    before = deepcopy(config)
    assert key.split(".")[1] in swap_head(config, "mmdet")[0]
    assert config == before
