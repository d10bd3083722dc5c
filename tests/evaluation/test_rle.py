import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_masks

from densevit.evaluation import rle

masks = arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=9))
margins = st.tuples(st.integers(0, 2), st.integers(0, 2))


def by_pycocotools(masks):
    encoded = coco_masks.encode(np.asfortranarray(masks.transpose(1, 2, 0), np.uint8))
    return [dict(mask, counts=mask["counts"].decode()) for mask in encoded]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(masks)
@example(np.ones((2, 3, 4), bool))
@example(np.zeros((2, 3, 4), bool))
def test_equals_pycocotools(device, masks):
    assert rle.encode_masks(torch.from_numpy(masks).to(device)) == by_pycocotools(masks)


@given(masks, margins, margins)
@example(np.ones((1, 3, 4), bool), (0, 0), (1, 0))
def test_a_crop_encodes_as_its_whole_image(masks, vertical, horizontal):
    whole = np.pad(masks, [(0, 0), vertical, horizontal])
    encoded = rle.encode_masks(torch.from_numpy(masks), (vertical[0], horizontal[0]), whole.shape[1:])
    assert encoded == by_pycocotools(whole)


def test_batches_strides_and_empty_inputs(monkeypatch):
    monkeypatch.setattr(rle, "BATCH_PIXELS", 100)
    masks = (torch.rand(7, 9, 5) > 0.5).mT
    assert rle.encode_masks(masks) == by_pycocotools(masks.numpy())
    assert rle.encode_masks(masks[:0]) == []
    assert rle.encode_masks(masks[:1, :0], (2, 2), (4, 4)) == by_pycocotools(np.zeros((1, 4, 4)))
