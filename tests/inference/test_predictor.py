from random import Random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from tiny_backbones import TINY
from tiny_runs import detr_config, mask_rcnn_config
from untrained import save_untrained

import densevit
from densevit.benchmark.memory import peak_memory
from densevit.configure.loading import load_config
from densevit.data.scenes import CLASSES, draw_scene
from densevit.errors import UserError
from densevit.models.build import scope_of
from densevit.tasks import detection

SCENE = draw_scene(Random(0), (150, 110))[0]
BGR = np.ascontiguousarray(np.asarray(SCENE)[..., ::-1])
SMALL_RESNET = dict(depth=18, base_channels=4, stem_channels=4)


def untrained(config, folder, **meta):
    return densevit.Predictor(config, save_untrained(config, folder / "weights.pth", **meta), "cpu")


def stock_segmentor(**head):
    options = {
        "model.backbone": SMALL_RESNET,
        "model.decode_head": dict(in_channels=32, channels=8, **head),
        "model.auxiliary_head": None,
    }
    config = load_config("mmseg::fcn/fcn_r50-d8_4xb4-80k_ade20k-512x512.py", options)
    config.test_pipeline[1]["scale"] = config.test_dataloader.dataset.pipeline[1]["scale"] = (96, 64)
    return config


def stock_detector():
    options = {
        "model.backbone": SMALL_RESNET,
        "model.neck": dict(in_channels=[4, 8, 16, 32], out_channels=8),
        "model.rpn_head": dict(in_channels=8, feat_channels=8),
        "model.roi_head": dict(
            bbox_roi_extractor=dict(out_channels=8),
            mask_roi_extractor=dict(out_channels=8),
            bbox_head=dict(in_channels=8, fc_out_channels=8),
            mask_head=dict(in_channels=8, conv_out_channels=8, num_convs=1),
        ),
        "model.test_cfg": dict(rpn=dict(max_per_img=30), rcnn=dict(score_thr=0.0, max_per_img=20)),
    }
    config = load_config("mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", options)
    config.test_dataloader.dataset.pipeline[1]["scale"] = (96, 64)
    return config


@pytest.fixture(scope="module")
def segmentor(tmp_path_factory):
    return untrained(load_config("demo"), tmp_path_factory.mktemp("segmentor"))


def test_paths_images_and_arrays_agree(segmentor, tmp_path):
    SCENE.save(tmp_path / "scène.png")
    array = np.array(SCENE)
    forms = [tmp_path / "scène.png", str(tmp_path / "scène.png"), SCENE.convert("RGBA"), array]
    expected = segmentor(SCENE)
    assert expected.labels.shape == (110, 150) and len(expected.names) > 1
    assert expected.classes == CLASSES
    for result in segmentor(forms):
        assert np.array_equal(result.labels, expected.labels)
    assert expected.draw(array).mode == "RGB"
    assert np.array_equal(array, SCENE)
    grey = SCENE.convert("L")
    assert np.array_equal(segmentor(np.asarray(grey)).labels, segmentor(grey.convert("RGB")).labels)


def test_exif_rotation_is_applied(segmentor, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    SCENE.save(tmp_path / "turned.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "turned.png"))
    assert upright.size == (110, 150)
    assert np.array_equal(segmentor(tmp_path / "turned.png").labels, segmentor(np.asarray(upright)).labels)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), "shape"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        (np.broadcast_to(np.uint8(0), (10000, 10000, 3)), "limit"),
        (np.zeros((1, 5000, 3), np.uint8), "cannot take a 5000x1"),
        (torch.zeros(3, 8, 8), "not a Tensor"),
        ("absent.jpg", "does not exist"),
    ],
)
def test_bad_images_are_refused(segmentor, image, message):
    with pytest.raises(UserError, match=message):
        segmentor(image)


@pytest.mark.parametrize("head", [{}, dict(num_classes=2, out_channels=1, threshold=0.5)])
def test_a_stock_segmentor_gives_mmsegs_labels(tmp_path, head):
    from mmseg.apis import inference_model

    predictor = untrained(stock_segmentor(**head), tmp_path)
    predictor.model.cfg = predictor.config
    with scope_of(predictor.config):
        if head:
            predictor.model.decode_head.threshold = (
                inference_model(predictor.model, BGR).seg_logits.data.mean().item()
            )
        expected = inference_model(predictor.model, BGR).pred_sem_seg.data[0].numpy()
    assert len(np.unique(expected)) > 1
    assert (predictor(SCENE).labels == expected).mean() > 0.999
    assert predictor.classes[:2] == (("0", "1") if head else ("wall", "building"))


def test_a_large_photo_never_has_full_size_logits(tmp_path):
    predictor = untrained(stock_segmentor(), tmp_path)
    photo = SCENE.resize((1600, 1200))
    assert peak_memory(lambda: predictor(photo)) < 32 * 1600 * 1200  # the logits take 600 bytes a pixel


def test_a_stock_detector_gives_mmdets_boxes_and_masks(tmp_path):
    from mmdet.apis import inference_detector

    predictor = untrained(stock_detector(), tmp_path)
    predictor.model.cfg = predictor.config
    result = predictor(SCENE)
    with scope_of(predictor.config):
        expected = inference_detector(predictor.model, BGR).pred_instances.numpy()
    assert len(result) == 20 and expected.masks.any()
    assert np.array_equal(result.labels, expected.labels)
    assert np.allclose(result.boxes, expected.bboxes.clip(0, [150, 110] * 2), atol=1e-4)
    assert np.array_equal(np.array(result.masks), expected.masks)
    assert result.names[0] == predictor.classes[expected.labels[0]] and predictor.classes[0] == "person"
    best = result.above(result.scores[4])
    assert len(best.masks) == len(best.boxes) == (expected.scores >= result.scores[4]).sum()


def test_masks_of_a_large_photo_are_found_small_and_enlarged(tmp_path, monkeypatch):
    predictor = untrained(load_config(mask_rcnn_config(tmp_path)), tmp_path)
    photo = SCENE.resize((1500, 1100))
    exact = predictor(photo)
    monkeypatch.setattr(detection, "MASK_PIXELS", 700 * 500)
    result = predictor(photo)
    assert np.allclose(result.boxes, exact.boxes, atol=0.01)
    assert sum(mask.stored.size for mask in result.masks) < sum(mask.stored.size for mask in exact.masks) / 4
    ours, theirs = np.array(result.masks[:10]), np.array(exact.masks[:10])
    assert (ours & theirs).sum() / (ours | theirs).sum() > 0.95


def test_detr_boxes_are_sorted_and_inside_the_image(tmp_path):
    result = untrained(load_config(detr_config(tmp_path)), tmp_path)(SCENE)
    assert len(result) == 8 and result.masks is None and set(result.names) <= {"cat", "dog"}
    assert (np.diff(result.scores) <= 0).all()
    assert (result.boxes >= 0).all() and (result.boxes <= [150, 110] * 2).all()


def test_a_classifier_gives_its_top_classes(tmp_path):
    config = load_config("swin_tiny_imagenet", {"model.backbone.arch": dict(TINY["swin"], _delete_=True)})
    config.test_dataloader.dataset.pipeline[1]["crop"] = 224 / 256
    predictor = untrained(config, tmp_path)
    square = SCENE.resize((256, 256))
    result = predictor(square)
    pixels = torch.from_numpy(np.array(square))[16:240, 16:240].permute(2, 0, 1)
    preprocessor = predictor.model.data_preprocessor
    expected = predictor.model(((pixels - preprocessor.mean) / preprocessor.std)[None])[0].softmax(0).topk(5)
    assert result.labels.tolist() == expected.indices.tolist()
    assert np.allclose(result.scores, expected.values.detach(), rtol=1e-4)
    assert predictor.classes[0] == "tench" and result.names[0] == predictor.classes[result.labels[0]]
    with pytest.raises(UserError, match="whole image"):
        densevit.Predictor(config, tmp_path / "weights.pth", window=64)


def test_names_in_the_checkpoint_win_and_nothing_is_downloaded(tmp_path):
    start = dict(type="Pretrained", checkpoint=str(tmp_path / "absent.pth"))
    config = load_config("demo", {"model.backbone.init_cfg": dict(start, _delete_=True)})
    assert untrained(config, tmp_path, classes=CLASSES[::-1]).classes == CLASSES[::-1]
