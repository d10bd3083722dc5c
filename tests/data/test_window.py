"""RandomWindow keeps labels on the pixels that they belong to."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks, PolygonMasks

from densevit.data.augmentation.window import GREY, RandomWindow

BOXES = np.array([[10, 12, 40, 50], [60, 30, 110, 70]], np.float32)
VALUES = (200, 30)


def scene(bands=3, polygons=False):
    """Two rectangles, each of its own grey, on 120x80 pixels."""
    masks = np.zeros((2, 80, 120), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, BOXES.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    outlines = [[box[[0, 1, 2, 1, 2, 3, 0, 3]]] for box in BOXES]
    return dict(
        img=np.repeat((masks[0] * VALUES[0] + masks[1] * VALUES[1])[..., None], bands, 2),
        gt_seg_map=masks[0] + 2 * masks[1],
        gt_bboxes=HorizontalBoxes(BOXES),
        gt_bboxes_labels=np.array([0, 1]),
        gt_ignore_flags=np.array([False, True]),
        gt_masks=PolygonMasks(outlines, 80, 120) if polygons else BitmapMasks(masks, 80, 120),
    )


def inner(mask):
    return cv2.erode(mask.astype(np.uint8), np.ones((7, 7)), borderValue=0) > 0


@given(st.integers(0, 10**6), st.floats(0.7, 2), st.booleans(), st.booleans(), st.sampled_from([1, 3, 6]))
def test_every_label_stays_on_its_pixels(seed, zoom, rotate, polygons, bands):
    np.random.seed(seed)
    step = RandomWindow((64, 96), scale_factor=zoom, jitter=1.2, focus=0.5, rotate=rotate)
    out = step(scene(bands, polygons))
    image, labels = out["img"], out["gt_seg_map"]
    assert image.shape == (64, 96, bands)
    for label, value in ((0, 0), (1, VALUES[0]), (2, VALUES[1]), (255, GREY)):
        assert (image[inner(labels == label)] == value).all()
    assert out["gt_ignore_flags"].tolist() == [label == 1 for label in out["gt_bboxes_labels"]]
    objects = zip(
        out["gt_bboxes_labels"], out["gt_bboxes"].numpy(), out["gt_masks"].to_ndarray(), strict=True
    )
    for label, box, mask in objects:
        assert (labels[inner(mask)] == label + 1).all()
        assert mask[inner(labels == label + 1)].all()
        if not (rotate and polygons):  # a turned polygon's box also holds what the window cuts off
            x, y, width, height = cv2.boundingRect((labels == label + 1).astype(np.uint8))
            np.testing.assert_allclose(box, [x, y, x + width, y + height], atol=1)


def test_a_whole_window_is_what_testing_sees():
    image = np.random.default_rng(0).integers(256, size=(80, 120, 3), dtype=np.uint8)
    assert np.array_equal(RandomWindow()(dict(img=image))["img"], image)
    halved = RandomWindow((40, 60), scale=(60, 60))(dict(img=image))["img"]
    np.testing.assert_allclose(halved, cv2.resize(image, (60, 40)), atol=1)


def test_focus_finds_a_speck_in_a_large_image():
    labels = np.zeros((1500, 1500), np.uint8)
    labels[700:716, 200:216] = 1

    def hits(focus):
        np.random.seed(0)
        step = RandomWindow((64, 64), focus=focus)
        return sum(
            step(dict(img=labels[..., None], gt_seg_map=labels))["gt_seg_map"].any() for _ in range(20)
        )

    assert hits(0) == 0
    assert hits(1) >= 18


@pytest.mark.parametrize("polygons", [False, True])
def test_an_image_without_objects(polygons):
    sample = scene(polygons=polygons)
    sample |= {key: sample[key][np.arange(0)] for key in sample if key not in ("img", "gt_seg_map")}
    out = RandomWindow((32, 32), focus=1, rotate=True)(sample)
    assert len(out["gt_bboxes"]) == len(out["gt_masks"]) == 0
