"""DETR's prediction heads, and the detections that their outputs stand for."""

import torch
from torch import Tensor, nn

from densevit.models.detr.boxes import cxcywh_to_xyxy


class PredictionHeads(nn.Module):
    """Gives each query class logits, with no-object last, and (cx, cy, w, h) as fractions of the image."""

    compiled_methods = ("forward",)

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.classes = nn.Linear(width, num_classes + 1)
        self.boxes = nn.ModuleList(nn.Linear(width, outputs) for outputs in (width, width, 4))

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        # In bfloat16, a coordinate on a 1333-pixel image would move in steps of 5 pixels.
        with torch.autocast(states.device.type, enabled=False):
            states = states.to(self.classes.weight.dtype)
            first, second, last = self.boxes
            return self.classes(states), last(second(first(states).relu()).relu()).sigmoid()


def detections(logits: Tensor, boxes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Every query's corners in pixels, score and label, for images of these (height, width) `sizes`.

    A query reports its best class even where no-object is likelier. Nothing is dropped or clipped.
    """
    scores, labels = logits.softmax(-1)[..., :-1].max(-1)
    return cxcywh_to_xyxy(boxes) * sizes.flip(1).repeat(1, 2)[:, None], scores, labels
