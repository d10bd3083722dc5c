"""Training on windows of an image, and testing on tiles of it."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmcv.image import rescale_size
from mmcv.transforms import BaseTransform

from densevit.errors import UserError
from densevit.registry import TRANSFORMS

GREY = 114
LEAST_VISIBLE = 0.3  # an object is dropped if less of it is in the window, and it fills less of the window
_OFF_CENTRE = 0.35  # how far a window's centre strays from the point that it is to show, in windows
_PROBES = 2**14  # the most pixels of a mask that are looked at for a point to show


@TRANSFORMS.register_module()
class RandomWindow(BaseTransform):
    """Scales, turns and crops an image and its labels in one pass, which only computes the window.

    Args:
        crop_size: The window's (height, width). None keeps the scaled image's.
        scale, scale_factor: As for `Resize` with `keep_ratio`: the long and the short side that the image is
            fitted into, or a factor.
        jitter: The scale is multiplied by up to this, or divided by it.
        focus: The share of windows that are put on an object or a class, with a preference for rare ones.
        rotate: Turns by any angle. A box without a mask is taken for that of an ellipse.
        seg_pad_val: The label of what lies outside the image.
    """

    def __init__(
        self,
        crop_size: Sequence[int] | None = None,
        scale: Sequence[int] | None = None,
        scale_factor: float = 1.0,
        jitter: float = 1.0,
        focus: float = 0.0,
        rotate: bool = False,
        seg_pad_val: int = 255,
    ) -> None:
        if jitter < 1 or scale_factor <= 0 or min([*(crop_size or ()), *(scale or ()), 1]) < 1:
            raise UserError("RandomWindow takes a jitter of at least 1, and sizes and a factor above 0.")
        self.crop_size, self.scale, self.scale_factor = crop_size, scale, scale_factor
        self.jitter, self.focus, self.rotate, self.seg_pad_val = jitter, focus, rotate, seg_pad_val

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = results["img"]
        own = np.array(image.shape[1::-1])
        zoom = rescale_size(tuple(own), tuple(self.scale), True)[1] if self.scale else self.scale_factor
        size = np.array(self.crop_size[::-1]) if self.crop_size else np.ceil(own * zoom).astype(int)
        zoom *= self.jitter ** np.random.uniform(-1, 1)
        angle = np.random.uniform(-np.pi, np.pi) if self.rotate else 0
        linear = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        shift = size / 2 - linear @ self._centre(results, own, size / zoom)
        warp = _Warp(linear, shift if self.rotate else shift.round(), size)  # at a zoom of 1, nothing blurs
        bands = np.atleast_3d(image)
        parts = [
            warp.pixels(bands[..., n : n + 4], cv2.INTER_LINEAR, GREY) for n in range(0, bands.shape[2], 4)
        ]
        results.update(img=np.dstack(parts), img_shape=tuple(size[::-1].tolist()), scale_factor=(zoom, zoom))
        if "gt_seg_map" in results:
            results["gt_seg_map"] = warp.pixels(results["gt_seg_map"], cv2.INTER_NEAREST, self.seg_pad_val)
        if "gt_bboxes" in results:
            self._move_objects(results, warp)
        return results

    def _centre(self, results: dict[str, Any], own: np.ndarray, extent: np.ndarray) -> np.ndarray:
        """The window stays inside the image, or the image inside the window."""
        point = self._subject(results) if np.random.rand() < self.focus else None
        if point is None:
            point = np.random.rand(2) * own
        else:
            point = point + np.random.uniform(-_OFF_CENTRE, _OFF_CENTRE, 2) * extent
        return point.clip(*np.sort([extent / 2, own - extent / 2], axis=0))

    def _subject(self, results: dict[str, Any]) -> np.ndarray | None:
        """A point of some class that the image has."""
        if "gt_bboxes" in results:
            labels, corners = results["gt_bboxes_labels"], _corners(results)
            if not len(labels):
                return None
            index = np.random.choice(np.flatnonzero(labels == np.random.choice(np.unique(labels))))
            return corners[index].reshape(2, 2).mean(0)
        step = 1 + int((results["gt_seg_map"].size / _PROBES) ** 0.5)
        top, left = (np.random.randint(min(step, side)) for side in results["gt_seg_map"].shape)
        labels = results["gt_seg_map"][top::step, left::step]
        classes, areas = np.unique(labels[labels != self.seg_pad_val], return_counts=True)
        if not len(classes):
            return None
        places = np.argwhere(labels == np.random.choice(classes, p=areas**-0.5 / (areas**-0.5).sum()))
        return (places[np.random.randint(len(places))] * step + (top, left))[::-1]

    def _move_objects(self, results: dict[str, Any], warp: "_Warp") -> None:
        low, high = np.hsplit(_corners(results), 2)
        centres = warp.points((low + high) / 2)
        reach = np.sqrt(np.square((high - low) / 2) @ np.square(warp.linear).T)
        low, high = (centres - reach).clip(0, warp.size), (centres + reach).clip(0, warp.size)
        whole = np.minimum(4 * reach.prod(1), warp.size.prod())
        kept = np.flatnonzero((high - low).prod(1) > LEAST_VISIBLE * whole)
        corners = np.hstack([low, high])[kept]
        if "gt_masks" in results:
            masks = warp.masks(results["gt_masks"][kept])
            if self.rotate and len(kept):
                tight = masks.get_bboxes("hbox").numpy().clip(0, np.tile(warp.size, 2))
                is_boxed = results["gt_bboxes_labels"][kept, None] < 0  # as CocoDataset marks them
                corners = np.where(is_boxed, corners, tight)
            shown = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(1))
            results["gt_masks"], kept, corners = masks[shown], kept[shown], corners[shown]
        boxes, corners = results["gt_bboxes"], corners.astype(np.float32)
        results["gt_bboxes"] = corners if isinstance(boxes, np.ndarray) else type(boxes)(corners)
        for key in results.keys() & {"gt_bboxes_labels", "gt_ignore_flags"}:
            results[key] = results[key][kept]


def _corners(results: dict[str, Any]) -> np.ndarray:
    return np.asarray(getattr(results["gt_bboxes"], "tensor", results["gt_bboxes"]))


class _Warp:
    """From an image to a window of `size` (width, height), in coordinates whose 0 is the image's edge."""

    def __init__(self, linear: np.ndarray, shift: np.ndarray, size: np.ndarray) -> None:
        self.linear, self.shift, self.size = linear, shift, size

    def points(self, points: np.ndarray) -> np.ndarray:
        return points @ self.linear.T + self.shift

    def pixels(self, pixels: np.ndarray, interpolation: int, fill: int) -> np.ndarray:
        matrix = np.column_stack([self.linear, self.points(np.full(2, 0.5)) - 0.5])  # OpenCV's 0 is a centre
        return cv2.warpAffine(pixels, matrix, self.size.tolist(), flags=interpolation, borderValue=[fill] * 4)

    def masks(self, masks: Any) -> Any:
        """mmdet's BitmapMasks or PolygonMasks."""
        if isinstance(masks.masks, np.ndarray):
            moved: list[Any] = [self.pixels(mask, cv2.INTER_NEAREST, 0) for mask in masks.masks]
        else:
            moved = [[self.points(part.reshape(-1, 2)).ravel() for part in parts] for parts in masks.masks]
        return type(masks)(moved, *self.size[::-1].tolist())


@TRANSFORMS.register_module()
class TiledView(BaseTransform):
    """Has a detector take the image in square tiles of `size` pixels, which share at least `overlap`.

    It only notes that under `tiles`, which the step that packs the sample must list in its `meta_keys`.
    """

    def __init__(self, size: int, overlap: int) -> None:
        if size < 32 or not 0 <= overlap <= 0.75 * size:
            raise UserError("A tile is at least 32 pixels, and its overlap up to three quarters of that.")
        self.size, self.overlap = size, overlap

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return dict(results, tiles=(self.size, self.overlap))
