import numpy as np
from PIL import Image

from densevit.tasks.detection import Detections, Mask
from densevit.tasks.drawing import OPACITY
from densevit.tasks.segmentation import Segmentation

PALETTE = ((255, 0, 0), (0, 0, 255))
GREEN = Image.new("RGB", (400, 300), (0, 200, 0))


def tinted(colour):
    return np.multiply(colour, OPACITY) + np.multiply((0, 200, 0), 1 - OPACITY)


def test_classes_are_tinted_and_named_inside_their_regions():
    labels = np.zeros((300, 400), np.uint8)
    labels[:, 250:] = 1
    picture = np.asarray(Segmentation(("a", "b"), PALETTE, labels).draw(GREEN))
    for label, colour in enumerate(PALETTE):
        assert np.allclose(picture[-1, -label], tinted(colour), atol=1)
        assert set(labels[(picture == colour).all(axis=2)]) == {label}


def test_accents_and_markup_are_drawn_as_they_are_spelt():
    labels = np.zeros((300, 400), np.uint8)
    names = ["cafe", "café", "cafè", "<b>cafe</b>", "$cafe$", '"cafe"', "ca\nfe", "кафе", "кафэ"]
    assert len({Segmentation((name,), PALETTE, labels).draw(GREEN).tobytes() for name in names}) == len(names)


def test_masks_and_boxes_land_on_their_pixels():
    mask = Mask((300, 400), 120, 110, 60, 40, np.ones((20, 30), bool))
    nothing = Mask((300, 400), 0, 0, 0, 0, np.ones((0, 0), bool))
    boxes = np.array([[100, 100, 200, 160], [400, 300, 400, 300]], np.float32)
    found = Detections(("a", "b"), PALETTE, np.array([0, 1]), np.array([0.9, 0.5]), boxes, [mask, nothing])
    picture = np.asarray(found.draw(GREEN))
    assert np.allclose(picture[np.asarray(mask)], tinted(PALETTE[0]), atol=1)
    assert picture[130, [100, 110, 200]].tolist() == [[255, 0, 0], [0, 200, 0], [255, 0, 0]]
    assert np.array_equal(found.above(0.95).draw(GREEN), GREEN)
