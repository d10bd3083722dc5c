from itertools import pairwise

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from densevit.tasks.detection import Detections, Mask, detect_in_windows
from densevit.tasks.segmentation import Segmentation, segment_in_windows
from densevit.tasks.tiling import spans


@given(st.integers(1, 3000), st.integers(32, 600), st.floats(0, 0.75))
def test_windows_overlap_and_their_cores_tile_the_axis(length, window, share):
    overlap = int(share * window)
    found = spans(length, window, overlap)
    axis = np.arange(length)
    assert np.array_equal(np.concatenate([axis[span.window][span.core_inside] for span in found]), axis)
    assert all(len(axis[span.window]) == min(window, length) for span in found)
    assert all(first.window.stop - second.window.start >= overlap for first, second in pairwise(found))


def test_segmenting_in_windows_equals_the_whole_for_a_local_model():
    def predict(pixels):
        return Segmentation((), (), cv2.medianBlur(np.ascontiguousarray(pixels[..., 0]), 9))

    pixels = np.random.default_rng(0).integers(0, 256, (203, 317, 3), np.uint8)
    assert np.array_equal(segment_in_windows(predict, pixels, 64, 8).labels, predict(pixels).labels)


def test_each_object_is_found_once_and_whole():
    def predict(pixels):
        """Finds white shapes, unless they are small beside the image."""
        _, parts, stats, _ = cv2.connectedComponentsWithStats(np.ascontiguousarray(pixels[..., 0]))
        seen = [(x, y, w, h) for x, y, w, h, _ in stats[1:] if max(w, h) > max(parts.shape) / 20]
        masks = [Mask(parts.shape, x, y, w, h, parts[y : y + h, x : x + w] > 0) for x, y, w, h in seen]
        boxes = np.array([(x, y, x + w, y + h) for x, y, w, h in seen], np.float32).reshape(-1, 4)
        return Detections((), (), np.zeros(len(seen), int), np.ones(len(seen), np.float32), boxes, masks)

    small = [(x, y, x + 12, y + 12) for x in range(0, 390, 43) for y in (0, 70, 95)]
    truth = sorted([*small, (50, 140, 380, 300)])
    pixels = np.zeros((300, 400, 3), np.uint8)
    for left, top, right, bottom in truth:
        pixels[top:bottom, left:right] = 255
    assert len(predict(pixels)) == 1
    result = detect_in_windows(predict, pixels, 100, 25)
    assert sorted(map(tuple, result.boxes.tolist())) == truth
    assert np.array_equal(np.array(result.masks).sum(axis=0), pixels[..., 0] > 0)
