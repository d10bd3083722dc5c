"""How wide the regions of each class are, and how a segmentor takes an image in tiles."""

from copy import copy

import numpy as np
from mmengine import Config

from densevit.data.transforms import LoadMask
from densevit.tasks.base import Extents, Size, Split, spread

_MASKS = 32


def region_widths(split: Split) -> Extents:
    """A class's width in an image is twice its area over its outline, which for a stripe is its width."""
    dataset = copy(split.dataset)
    dataset.data_list, dataset.serialize_data = spread(split.survey.samples, _MASKS), False
    dataset._fully_initialized = True
    count, sizes, things = len(dataset.classes), [], []
    for index in range(len(dataset)):
        labels = np.minimum(
            LoadMask().transform(dataset.get_data_info(index))["gt_seg_map"], np.uint16(count)
        )
        outlines = np.zeros(count + 1)
        for one, other in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
            differ = one != other
            outlines += np.bincount(np.concatenate([one[differ], other[differ]]), minlength=count + 1)
        areas = np.bincount(labels.ravel(), minlength=count + 1)
        things += [(index, n, 2 * areas[n] / outlines[n]) for n in np.flatnonzero(outlines[:count]).tolist()]
        sizes.append(labels.shape)
    return Extents(np.array(sizes), things)


def slide(config: Config, window: Size) -> None:
    stride = tuple(3 * side // 4 for side in window)
    config.model.test_cfg = dict(
        config.model.get("test_cfg") or {}, mode="slide", crop_size=window, stride=stride
    )
