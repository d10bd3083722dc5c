"""A detector's result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision.ops import batched_nms

from densevit.tasks.drawing import Overlay
from densevit.tasks.polygons import polygons_of
from densevit.tasks.results import USUAL_THRESHOLD, Scored, Shape
from densevit.tasks.tiling import windows

SAME_OBJECT_IOU = 0.5
_EDGE = 0.01  # a box this near to a window's edge, as a share of the window, may be cut off by it


@dataclass(frozen=True, eq=False)
class Mask:
    """One object's pixels, kept at the size of its own region. `np.asarray(mask)` is bool [H, W]."""

    shape: tuple[int, int]  # of the whole image
    left: int
    top: int
    width: int
    height: int
    stored: np.ndarray = field(repr=False)  # bool; coarser than the region in a large image

    @property
    def crop(self) -> np.ndarray:
        """bool [height, width]."""
        if self.stored.shape == (self.height, self.width):
            return self.stored
        return cv2.resize(self.stored * np.uint8(255), (self.width, self.height)) > 127

    @property
    def polygons(self) -> list[np.ndarray]:
        """[P, 2] corners as x, y in the image, for each of its connected parts."""
        return polygons_of(self.crop, self.left, self.top)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.zeros(self.shape, dtype or bool)
        whole[self.top : self.top + self.height, self.left : self.left + self.width] = self.crop
        return whole


@dataclass(eq=False)
class Detections(Scored):
    """N objects, best first. `boxes` are [N, 4] as x1, y1, x2, y2; `masks` is None for a box detector."""

    boxes: np.ndarray
    masks: list[Mask] | None
    threshold: float = USUAL_THRESHOLD  # the model's

    @property
    def polygons(self) -> list[list[np.ndarray]] | None:
        """Those of each mask."""
        return None if self.masks is None else [mask.polygons for mask in self.masks]

    def above(self, score: float | None = None) -> Self:
        """Those that score at least `score`, which is by default the model's threshold."""
        return super().above(self.threshold if score is None else score)

    def pictures(self, pixels: np.ndarray, min_score: float) -> dict[str, Image.Image]:
        return dict(overlay=self.above(min_score).draw_over(pixels))

    def shapes(self, min_score: float) -> list[Shape]:
        """Empty masks and boxes are left out."""
        kept = self.above(min_score)
        labels = kept.labels.tolist()
        if (polygons := kept.polygons) is not None:
            return [Shape.of(*pair) for pair in zip(labels, polygons, strict=True) if pair[1]]
        boxes = zip(labels, kept.boxes.tolist(), strict=True)
        return [Shape(label, box, []) for label, box in boxes if min(box[2] - box[0], box[3] - box[1]) >= 1]

    def _take(self, indices: np.ndarray) -> Self:
        masks = self.masks and [self.masks[index] for index in indices]
        return replace(super()._take(indices), boxes=self.boxes[indices], masks=masks)

    def _paint(self, overlay: Overlay) -> None:
        for label, mask in zip(self.labels, self.masks or (), strict=False):
            overlay.tint(mask.crop, mask.left, mask.top, overlay.shade(self.palette[label]))
        for label, score, box in zip(self.labels, self.scores, self.boxes, strict=True):
            overlay.frame(box, self.classes[label], self.palette[label], f" {score:.0%}")


def detect_in_windows(
    predict: Callable[[np.ndarray], Detections], pixels: np.ndarray, window: int, overlap: int
) -> Detections:
    """Keeps what lies whole in a window. A pass over the whole image finds what fits into none."""
    height, width = pixels.shape[:2]
    whole = predict(pixels)
    merged = [whole]
    for down, across in windows(pixels, window, overlap):
        part = predict(pixels[down.window, across.window])
        left, top = across.window.start, down.window.start
        bounds = np.array([left, top, across.window.stop, down.window.stop])
        part.boxes += (left, top, left, top)
        if part.masks:
            part.masks = [
                replace(m, shape=(height, width), left=m.left + left, top=m.top + top) for m in part.masks
            ]
        cut = (abs(part.boxes - bounds) <= max(_EDGE * window, 1)) & (bounds != (0, 0, width, height))
        merged.append(part[~cut.any(axis=1)])
    fields: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in merged])
        for name in ("labels", "scores", "boxes")
    }
    masks = [mask for part in merged for mask in part.masks or ()]
    everything = replace(whole, masks=masks if masks else whole.masks, **fields)
    tensors = (torch.from_numpy(fields[name]) for name in ("boxes", "scores", "labels"))
    return everything[batched_nms(*tensors, SAME_OBJECT_IOU).numpy()]
