"""mmseg's training steps with less work. From the same random state they give the same samples."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms.utils import cache_randomness
from mmengine.structures import PixelData
from mmseg.datasets import transforms

from densevit.data.augmentation.padding import padding_of
from densevit.data.masks import split_runs
from densevit.registry import TRANSFORMS

Box = tuple[int, int, int, int]  # top, bottom, left, right

_LEVELS = np.arange(256, dtype=np.uint8)
_HUE, _SATURATION = 0, 1
_FLIP_CODES = {"horizontal": 1, "vertical": 0, "diagonal": -1}
_CROP_TRIALS = 10


@TRANSFORMS.register_module()
class RandomCrop(transforms.RandomCrop):
    """Counts a crop's classes by runs of equal labels, where mmseg sorts its pixels."""

    @cache_randomness
    def crop_bbox(self, results: dict[str, Any]) -> Box:
        box = self._draw(results["img"])
        refused = set()  # an image no larger than the crop has only one box
        for _ in range(_CROP_TRIALS if self.cat_max_ratio < 1 else 0):
            if box not in refused and self._is_mixed(self.crop(results["gt_seg_map"], box)):
                break
            refused.add(box)
            box = self._draw(results["img"])
        return box

    def _draw(self, image: np.ndarray) -> Box:
        height, width = self.crop_size
        top = np.random.randint(max(image.shape[0] - height, 0) + 1)
        left = np.random.randint(max(image.shape[1] - width, 0) + 1)
        return top, top + height, left, left + width

    def _is_mixed(self, labels: np.ndarray) -> bool:
        values, lengths = split_runs(labels)
        counted = values != self.ignore_index
        classes = values[counted]
        if classes.dtype not in (np.uint8, np.uint16):  # may be negative, or too large to be an index
            classes = np.unique(classes, return_inverse=True)[1]
        areas = np.bincount(classes, lengths[counted])
        return bool(np.count_nonzero(areas) > 1 and areas.max() / areas.sum() < self.cat_max_ratio)


@TRANSFORMS.register_module()
class RandomFlip(transforms.RandomFlip):
    """Flips with OpenCV. mmseg leaves a reversed view, which the next step copies a pixel at a time."""

    def _flip(self, results: dict[str, Any]) -> None:
        image = results["img"]
        super()._flip(results)
        if image.dtype == np.uint8 and image.shape[2:] == (3,):
            results["img"] = cv2.flip(image, _FLIP_CODES[results["flip_direction"]])

    def _flip_seg_map(self, seg_map: np.ndarray, direction: str) -> np.ndarray:
        if seg_map.dtype == np.uint8 and seg_map.ndim == 2 and self.swap_seg_labels is None:
            return cv2.flip(seg_map, _FLIP_CODES[direction])
        return super()._flip_seg_map(seg_map, direction)


@TRANSFORMS.register_module()
class PhotoMetricDistortion(transforms.PhotoMetricDistortion):
    """Looks each change up in a table of the 256 levels. Only three bands have a hue and a saturation."""

    def convert(self, img: np.ndarray, alpha: float = 1, beta: float = 0) -> np.ndarray:
        stock = super().convert
        return _map_levels(img, lambda levels: stock(levels, alpha, beta))

    def saturation(self, img: np.ndarray) -> np.ndarray:
        if img.shape[2:] != (3,) or not np.random.randint(2):
            return img
        stock, factor = super().convert, np.random.uniform(self.saturation_lower, self.saturation_upper)
        return _map_in_hsv(img, _SATURATION, lambda levels: stock(levels, factor))

    def hue(self, img: np.ndarray) -> np.ndarray:
        if img.shape[2:] != (3,) or not np.random.randint(2):
            return img
        turn = np.random.randint(-self.hue_delta, self.hue_delta)
        return _map_in_hsv(img, _HUE, lambda levels: ((levels.astype(int) + turn) % 180).astype(np.uint8))


def _map_levels(image: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`change(image)`, for a function that treats each value alone."""
    if image.dtype != np.uint8:
        return change(image)
    return cv2.LUT(image, change(_LEVELS)).reshape(image.shape)


def _map_in_hsv(image: np.ndarray, channel: int, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    plane = _map_levels(cv2.extractChannel(hsv, channel), change)
    cv2.insertChannel(plane.astype(hsv.dtype, copy=False), hsv, channel)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)


@TRANSFORMS.register_module()
class PackSegInputs(transforms.PackSegInputs):
    """Leaves the image's channels last in memory, as they come and as the model wants them.

    With `byte_labels`, 8-bit labels stay so, which only `densevit.SegDataPreProcessor` accepts.
    """

    def __init__(self, *args: Any, byte_labels: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.byte_labels = byte_labels

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        rest = dict(results)
        image = rest.pop("img", None)
        labels = rest.get("gt_seg_map")
        narrow = self.byte_labels and labels is not None and labels.dtype == np.uint8 and labels.ndim == 2
        if narrow:
            del rest["gt_seg_map"]
        packed = super().transform(rest)
        if "picture" in results:
            packed["data_samples"].set_metainfo(dict(img_padding_size=padding_of(results)))
        if narrow:
            packed["data_samples"].gt_sem_seg = PixelData(data=_channels_first(labels))
        return packed if image is None else dict(inputs=_channels_first(image), **packed)


def _channels_first(pixels: Any) -> torch.Tensor:
    return torch.from_numpy(np.require(np.atleast_3d(pixels), requirements=["C", "W"]).transpose(2, 0, 1))
