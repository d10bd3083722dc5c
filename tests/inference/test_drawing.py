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
    assert np.allclose(picture[111:149, 121:179], tinted(PALETTE[0]), atol=1)
    assert picture[[110, 149, 130, 130], [150, 150, 120, 179]].min() == 255  # its outline
    assert picture[130, [100, 110, 200]].tolist() == [[255, 0, 0], [0, 200, 0], [255, 0, 0]]
    assert np.array_equal(found.above(0.95).draw(GREEN), GREEN)


def test_the_background_is_neither_painted_nor_named():
    labels = np.zeros((300, 400), np.uint8)
    labels[:, 250:] = 1
    for name in ("background", "_background_", "Unlabeled"):
        picture = np.asarray(Segmentation((name, "b"), PALETTE, labels).draw(GREEN))
        assert (picture[:, :250] == (0, 200, 0)).all()
        assert np.allclose(picture[-1, -1], tinted(PALETTE[1]), atol=1)


def test_a_crowd_of_one_class_stays_apart_and_in_view():
    corners = [(x, y) for y in range(40, 240, 20) for x in range(0, 400, 20)]
    masks = [Mask((300, 400), x, y, 20, 20, np.ones((20, 20), bool)) for x, y in corners]
    boxes = np.array([(x, y, x + 20, y + 20) for x, y in corners], np.float32)
    found = Detections(("cell",), PALETTE, np.zeros(200, int), np.full(200, 0.9), boxes, masks)
    picture = np.asarray(found.draw(GREEN)).astype(int)
    insides = picture[40:240].reshape(10, 20, 20, 20, 3)[:, 3:17, :, 3:17]
    assert not np.ptp(insides, axis=(1, 3)).any()  # no name lies on any
    assert (abs(np.diff(insides[:, 0, :, 0], axis=1)).sum(2) > 30).all()
    assert (picture[:40] == PALETTE[0]).all(2).any()  # but the class is named
