"""mmdet's box head, and the choice of detections from its output."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from mmdet.models import roi_heads
from mmengine.structures import InstanceData
from torch import Tensor

from densevit.models.detection.box_coding import decode
from densevit.models.detection.sampling import Padded, pick
from densevit.models.detection.suppression import MOST_CANDIDATES, best_survivors, image_limits
from densevit.ops.linear import linear
from densevit.ops.overlaps import survivors
from densevit.registry import MODELS

FIRST_CANDIDATES = 1024


@MODELS.register_module()
class Shared2FCBBoxHead(roi_heads.Shared2FCBBoxHead):
    """Its outputs are in float32: half precision would round boxes, and tie scores."""

    def forward(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x = (self.avg_pool(x) if self.with_avg_pool else x).flatten(1)
        for layer in self.shared_fcs:
            x = linear(x, layer.weight, layer.bias).relu()
        logits = self.fc_cls(x).float() if self.with_cls else None
        return logits, self.fc_reg(x).float() if self.with_reg else None


def detect(
    coder: Any, proposals: Padded, logits: Tensor, deltas: Tensor, metas: Sequence[dict], cfg: Any
) -> list[InstanceData] | None:
    """mmdet's detections from [batch, proposals, ...] outputs, or None if they take too many candidates.

    Only a better box can suppress another. Once enough of the best candidates survive, the rest need be
    neither decoded nor compared.
    """
    classes = logits.shape[2] - 1
    scores = logits.softmax(2)[..., :-1].where(proposals.present[..., None], -1).nan_to_num(-1).flatten(1)
    deltas = deltas.unflatten(2, (-1, 4)).expand(-1, -1, classes, -1).flatten(1, 2)
    limits = image_limits(metas, logits.device)
    for count in (FIRST_CANDIDATES, MOST_CANDIDATES):
        best, chosen = scores.topk(min(count, scores.shape[1]))
        labels, valid = chosen % classes, best > cfg["score_thr"]
        boxes = decode(coder, pick(proposals.boxes, chosen // classes), pick(deltas, chosen), limits)
        apart = boxes.double() + labels[..., None] * (limits.amax(2, keepdim=True) + 1)  # classes never meet
        kept = survivors(apart, valid, cfg["nms"]["iou_threshold"])
        found = best_survivors(boxes, best, labels, kept, cfg["max_per_img"])
        is_short = [len(image) < cfg["max_per_img"] for image in found]
        has_more = valid[:, -1].tolist() if any(is_short) and count < scores.shape[1] else []
        if not any(compress(has_more, is_short)):
            return found
    return None
