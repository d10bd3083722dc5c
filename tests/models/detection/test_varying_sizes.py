"""Compiled detectors meet ever new sizes and numbers of objects, and must not compile anew for each."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_detectors import batch, losses_and_gradients, tiny_config
from tiny_detr import TRANSFORMER

from densevit.configure.loading import load_config
from densevit.engine.compilation import compile_model
from densevit.models.build import build_model

# The first objects give 0, 1 and 2 positives too, as an untrained model's proposals rarely match.
OBJECTS = [(7, 3), (0, 0), (1, 0), (1, 1), (40, 2)]


def mask_rcnn():
    options = {"model.train_cfg.rpn_proposal.nms_pre": 50, "model.train_cfg.rcnn.assigner.pos_iou_thr": 0.99}
    return build_model(tiny_config(options=options))


def detr():
    options = {
        "model.backbone.arch": dict(depths=(1, 1), width=8, _delete_=True),
        "model.backbone.out_indices": (1,),
        "model.transformer": dict(TRANSFORMER, encoder_layers=1, decoder_layers=2),
    }
    return build_model(load_config("detr_r50_coco", options))


def graphs_over_a_run(model, backend):
    """How many graphs exist after each of 16 steps."""
    torch.compiler.reset()
    assert compile_model(model, varying_sizes=True, backend=backend)
    statistics, draw = torch._dynamo.utils.counters["stats"], random.Random(0).randrange
    before, counts = statistics["unique_graphs"], []
    for objects in OBJECTS + [(draw(12), draw(2, 12)) for _ in range(11)]:
        losses_and_gradients(model, batch(objects, [(draw(130, 330), draw(130, 330)) for _ in objects]))
        counts.append(statistics["unique_graphs"] - before)
    return counts


def assert_settles(counts):
    assert counts[0] >= 5
    assert counts[-1] <= counts[0] + 8, counts
    assert counts[-1] <= counts[len(OBJECTS)] + 1, counts


@pytest.mark.parametrize("make", [mask_rcnn, detr])
def test_tracing_settles(make):
    assert_settles(graphs_over_a_run(make(), "eager"))


@pytest.mark.slow
def test_inductor_settles_for_a_gpu(shared):
    """Its lowering adds guards of its own: with some options, a convolution's gradient fixes every size."""
    code = (
        "import densevit, roofline, test_varying_sizes as t\n"
        "with roofline.pretend_h100(): t.assert_settles(t.graphs_over_a_run(t.detr().cuda(), 'inductor'))"
    )
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, (shared / "gpu", here, here.parents[1], here.parents[2])))
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, check=True)
