import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as rle
from scipy import ndimage

from densevit.tasks import polygons as module
from densevit.tasks.detection import Detections, Mask
from densevit.tasks.polygons import joined, polygons_of
from densevit.tasks.segmentation import Segmentation

masks = arrays(bool, st.tuples(st.integers(1, 14), st.integers(1, 14)), fill=st.nothing())


def filled(polygons, shape):
    """By pycocotools, which is what COCO's polygons mean."""
    if not polygons:
        return np.zeros(shape, bool)
    return rle.decode(rle.merge(rle.frPyObjects([part.ravel().tolist() for part in polygons], *shape))) > 0


@settings(max_examples=60)
@given(masks)
def test_without_tolerance_polygons_are_the_mask_holes_and_all(inside):
    tolerance, module.TOLERANCE = module.TOLERANCE, 0
    try:
        polygons = polygons_of(inside)
    finally:
        module.TOLERANCE = tolerance
    assert np.array_equal(filled(polygons, inside.shape), inside)
    assert not polygons or np.array_equal(filled([joined(polygons)], inside.shape), inside)


@settings(max_examples=60)
@given(masks)
def test_each_part_has_one_polygon_however_thin(inside):
    polygons = polygons_of(inside)
    assert len(polygons) == ndimage.label(inside, np.ones((3, 3)))[1]
    assert all(len(part) >= 3 and filled([part], inside.shape).any() for part in polygons)


def test_a_ring_has_few_corners_and_keeps_its_hole():
    radius = np.hypot(*np.ogrid[-100:100, -120:120])
    ring = (radius > 40) & (radius < 90)
    found = Segmentation(("hole", "ring"), (), ring.astype(np.uint8)).polygons
    (outline,) = found["ring"]
    drawn = filled([outline], ring.shape)
    assert len(found["hole"]) == 2 and len(outline) < 150
    assert (drawn & ring).sum() / (drawn | ring).sum() > 0.985


def test_detections_polygons_lie_in_the_image():
    masks = [
        Mask((50, 60), 20, 10, 8, 6, np.ones((3, 4), bool)),
        Mask((50, 60), 0, 0, 0, 0, np.ones((0, 0), bool)),
    ]
    found = Detections(("a",), (), np.zeros(2, int), np.ones(2), np.zeros((2, 4)), masks)
    (square,), nothing = found.polygons
    assert sorted(square.tolist()) == [[20, 10], [20, 16], [28, 10], [28, 16]] and nothing == []
    assert [shape.box for shape in found.shapes(0.5)] == [[20, 10, 28, 16]]


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([0, 1, 2, 5]))
def test_neighbouring_regions_leave_no_gap_and_do_not_overlap(seed, blur):
    noise = np.random.default_rng(seed).random((4, 40, 50))
    labels = ndimage.gaussian_filter(noise, (0, blur, blur)).argmax(0).astype(np.uint8)
    found = Segmentation(tuple("abcd"), (), labels).polygons
    drawn = np.array([filled(found.get(name), labels.shape) for name in "abcd"])
    assert (drawn.sum(0) == 1).all()
    assert (drawn.argmax(0) == labels).mean() > 0.9
