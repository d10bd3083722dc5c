"""The MPViT authors' detectors find what they find in detectron2.

The slow tests need $DENSEVIT_DETECTRON2, a Python that has detectron2, timm and einops, and $DENSEVIT_MPVIT,
a checkout of the authors' repository. They also check detectron2_figures.json, which the quick tests read.
"""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from mpvit_figures import gaussian, official_state
from PIL import Image

import densevit
from densevit.checkpoints.filling import load_start
from densevit.checkpoints.published import shipped_weights
from densevit.configure.loading import load_config
from densevit.models.build import build_model

FIGURES, PEER = (
    Path(__file__).with_name("detectron2_figures.json"),
    Path(__file__).parents[2] / "detectron2_peer.py",
)
MASK_RCNN, RETINANET = "mpvit_tiny_maskrcnn_coco", "mpvit_tiny_retinanet_coco"
CONFIGS = {
    MASK_RCNN: "maskrcnn/mask_rcnn_mpvit_tiny_1x.yaml",
    RETINANET: "retinanet/retinanet_mpvit_tiny_1x.yaml",
}
# Our options and detectron2's for a small run.
SMALL = {
    MASK_RCNN: {"model.test_cfg.rpn.max_per_img": 30, "model.test_cfg.rcnn.max_per_img": 10},
    RETINANET: {"model.test_cfg.max_per_img": 30},
}
THEIR_SMALL = {
    MASK_RCNN: "MODEL.RPN.POST_NMS_TOPK_TEST 30 TEST.DETECTIONS_PER_IMAGE 10 INPUT.MIN_SIZE_TEST 90",
    RETINANET: "TEST.DETECTIONS_PER_IMAGE 30 INPUT.MIN_SIZE_TEST 90",
}
both = pytest.mark.parametrize("name", CONFIGS)


@cache
def seeded_state(name):
    """In detectron2's layout. Each tensor is seeded by its key, so a misplaced one shows."""
    backbone = official_state("tiny")
    state = {
        f"backbone.bottom_up.backbone.{k}": backbone[k] for k in backbone if not k.startswith("cls_head")
    }

    def layer(key, *shape, gain=1.0, bias=0.0):
        noise = gaussian(key, *shape)
        noise -= noise.mean(1, keepdim=True)  # or one class would win everywhere
        state[f"{key}.weight"] = gain * noise / noise[0].numel() ** 0.5
        state[f"{key}.bias"] = bias + 0.1 * gaussian(f"{key}.bias", shape[0])

    for level, width in [*enumerate((96, 176, 216, 216), 2)][name == RETINANET :]:
        layer(f"backbone.fpn_lateral{level}", 256, width, 1, 1)
        layer(f"backbone.fpn_output{level}", 256, 256, 3, 3)
    if name == RETINANET:
        layer("backbone.top_block.p6", 256, 216, 3, 3)
        layer("backbone.top_block.p7", 256, 256, 3, 3)
        for key in (f"head.{kind}_subnet.{index}" for kind in ("cls", "bbox") for index in (0, 2, 4, 6)):
            layer(key, 256, 256, 3, 3, gain=1.4)
        layer("head.cls_score", 9 * 80, 256, 3, 3, gain=0.3, bias=-3)
        layer("head.bbox_pred", 9 * 4, 256, 3, 3, gain=0.3)
        return state
    layer("proposal_generator.rpn_head.conv", 256, 256, 3, 3)
    layer("proposal_generator.rpn_head.objectness_logits", 3, 256, 1, 1)
    layer("proposal_generator.rpn_head.anchor_deltas", 12, 256, 1, 1, gain=0.3)
    layer("roi_heads.box_head.fc1", 1024, 256 * 49)
    layer("roi_heads.box_head.fc2", 1024, 1024)
    layer("roi_heads.box_predictor.cls_score", 81, 1024, gain=2)
    layer("roi_heads.box_predictor.bbox_pred", 320, 1024)
    for index in range(1, 5):
        layer(f"roi_heads.mask_head.mask_fcn{index}", 256, 256, 3, 3, gain=1.4)
    layer("roi_heads.mask_head.deconv", 256, 256, 2, 2, gain=2)
    layer("roi_heads.mask_head.predictor", 80, 256, 1, 1, bias=0.5)
    return state


def picture():
    """Larger than the small run's size, since Pillow and OpenCV differ most in shrinking."""
    blocks = gaussian("blocks", 10, 14, 3).repeat_interleave(15, 0).repeat_interleave(15, 1)
    return (128 + 50 * blocks + 20 * gaussian("noise", 150, 210, 3)).clamp(0, 255).byte().numpy()


def small_options(name):
    return SMALL[name] | {"test_dataloader.dataset.pipeline.1.scale": (1333, 90)}


def assert_figures(name, boxes, scores, labels, masks):
    expected = json.loads(FIGURES.read_text())[name]
    assert labels.tolist() == expected["labels"]
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-4)
    np.testing.assert_allclose(boxes, expected["boxes"], atol=0.01)
    np.testing.assert_allclose([np.asarray(mask).sum() for mask in masks], expected["areas"], atol=2)


def assert_found(name, found):
    assert_figures(name, found.boxes, found.scores, found.labels, found.masks or [])


@both
def test_detections_are_those_recorded_from_detectron2(name, tmp_path):
    torch.save(dict(model=seeded_state(name), iteration=89999), file := tmp_path / "model.pth")
    options = small_options(name) | {"model.data_preprocessor.mean": [127.5] * 3}  # the authors' is used
    assert_found(name, densevit.Predictor(name, file, "cpu", cfg_options=options)(picture()))


@pytest.mark.slow
@both
def test_an_export_finds_the_same(name, tmp_path):
    torch.save(dict(model=seeded_state(name)), file := tmp_path / "model.pth")
    densevit.export(name, file, out=tmp_path / "model.onnx", cfg_options=small_options(name))
    assert_found(name, densevit.Predictor(tmp_path / "model.onnx", device="cpu")(picture()))


def test_fine_tuning_renews_only_the_class_layer():
    model = build_model(load_config(RETINANET, {"model.bbox_head.num_classes": 3}))
    before = {key: value.clone() for key, value in model.named_parameters()}
    load_start(model, "model.pth", dict(model=seeded_state(RETINANET)))
    new = [key for key, value in model.named_parameters() if value.equal(before[key])]
    assert new == ["bbox_head.retina_cls.weight", "bbox_head.retina_cls.bias"]


def in_detectron2(name, folder, images, options=""):
    python, authors = map(os.environ.get, ("DENSEVIT_DETECTRON2", "DENSEVIT_MPVIT"))
    if not (python and authors):
        pytest.skip("set DENSEVIT_DETECTRON2 and DENSEVIT_MPVIT")
    torch.save(seeded_state(name), folder / "state.pth")
    (folder / "images").mkdir()
    for index, image in enumerate(images):
        image.save(folder / "images" / f"{index}.png")
    words = [python, "-I", PEER, Path(authors, "detectron2"), CONFIGS[name], folder, *options.split()]
    subprocess.run(words, check=True)
    return torch.load(folder / "found.pth")


@pytest.mark.slow
@both
def test_the_recorded_figures_are_detectron2s(name, tmp_path):
    [found] = in_detectron2(name, tmp_path, [Image.fromarray(picture())], THEIR_SMALL[name]).values()
    assert_figures(
        name, found["pred_boxes"], found["scores"], found["pred_classes"], found.get("pred_masks", [])
    )


@pytest.mark.slow
@both
def test_a_name_gives_detectron2s_detections_on_photos(name, shared, server, tmp_path):
    photos = [Image.open(path).convert("RGB") for path in sorted(shared.glob("data/coco/val2017/*"))[:2]]
    expected = in_detectron2(name, tmp_path, photos)
    server.files[f"/{Path(shipped_weights()[name].source).name}"] = (tmp_path / "model.pth").read_bytes()
    predictor = densevit.Predictor(name, device="cpu")
    for image, theirs in expected.items():
        ours = predictor(tmp_path / "images" / image)
        # Detections whose scores nearly tie may come in either order.
        rows = torch.column_stack([theirs["pred_boxes"], theirs["pred_classes"]]).numpy()
        order = np.abs(rows[:, None] - np.column_stack([ours.boxes, ours.labels])).max(2).argmin(1)
        assert sorted(order) == list(range(100))
        ours = ours[order]
        assert ours.labels.tolist() == theirs["pred_classes"].tolist()
        np.testing.assert_allclose(ours.scores, theirs["scores"], atol=1e-4)
        np.testing.assert_allclose(ours.boxes, theirs["pred_boxes"], atol=0.01)
        if name == MASK_RCNN:
            masks, (least, most) = torch.from_numpy(np.stack(ours.masks)), theirs["bounds"]
            assert (least <= masks).all() and (masks <= most).all() and least.sum() > 0.98 * most.sum()
