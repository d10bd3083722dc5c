"""mmdet's box head, and the choice of detections from its output."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from mmdet.models import roi_heads
from mmengine.structures import InstanceData
from torch import Tensor, nn

from densevit.layers.linear import Linear
from densevit.models.detection.box_coding import decode
from densevit.models.detection.sampling import PaddedBoxes, gather_boxes
from densevit.models.detection.suppression import MAX_CANDIDATES, image_limits, top_kept
from densevit.ops.overlaps import nms_mask
from densevit.registry import MODELS

FIRST_CANDIDATES = 1024


@MODELS.register_module()
class Shared2FCBBoxHead(roi_heads.Shared2FCBBoxHead):
    """Its outputs are in float32: half precision would round boxes, and tie scores."""

    shared_fcs: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.shared_fcs = nn.ModuleList(Linear(fc.in_features, fc.out_features) for fc in self.shared_fcs)

    def forward(self, x: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if output is None else output.float() for output in super().forward(x))


def detect(
    coder: Any, proposals: PaddedBoxes, logits: Tensor, deltas: Tensor, metas: Sequence[dict], cfg: Any
) -> list[InstanceData] | None:
    """mmdet's detections from [batch, proposals, ...] outputs, or None if they take too many candidates.

    Only a better box can suppress another. Once enough of the best candidates survive, the rest need be
    neither decoded nor compared.
    """
    classes = logits.shape[2] - 1
    scores = logits.softmax(2)[..., :-1].where(proposals.valid[..., None], -1).nan_to_num(-1).flatten(1)
    deltas = deltas.unflatten(2, (-1, 4)).expand(-1, -1, classes, -1).flatten(1, 2)
    limits = image_limits(metas, logits.device)
    for count in (FIRST_CANDIDATES, MAX_CANDIDATES):
        best, chosen = scores.topk(min(count, scores.shape[1]))
        labels, valid = chosen % classes, best > cfg["score_thr"]
        boxes = decode(
            coder, gather_boxes(proposals.boxes, chosen // classes), gather_boxes(deltas, chosen), limits
        )
        kept = nms_mask(boxes, labels.where(valid, -1), cfg["nms"]["iou_threshold"])
        found = top_kept(boxes, best, labels, kept, cfg["max_per_img"])
        is_short = [len(image) < cfg["max_per_img"] for image in found]
        has_more = valid[:, -1].tolist() if any(is_short) and count < scores.shape[1] else []
        if not any(compress(has_more, is_short)):
            return found
    return None
