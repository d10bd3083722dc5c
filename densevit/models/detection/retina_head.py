"""mmdet's RetinaNet head, with detectron2's loss divisor and order of clipping."""

from typing import Any

import torch
from mmdet.models import dense_heads
from mmdet.models.task_modules import AssignResult, MaxIoUAssigner
from mmdet.structures.bbox import get_box_tensor
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import clip_boxes_to_image

from densevit.models.detection.sampling import IGNORED, is_max_iou, match, pad_boxes
from densevit.registry import MODELS


class ChunkedAssigner:
    """Assigns as `settings` would, without holding the IoU of every object and anchor."""

    def __init__(self, settings: MaxIoUAssigner) -> None:
        self.settings = settings

    def assign(self, anchors: InstanceData, objects: InstanceData, ignored: Any = None) -> AssignResult:
        boxes = (pad_boxes([get_box_tensor(part)]) for part in (anchors.priors, objects.bboxes))
        matches = match(self.settings, *boxes)[0, :-1]
        # mmdet counts objects from 1, with 0 for the background and -1 for ignored anchors.
        labels = F.pad(objects.labels, (-IGNORED, 0), value=-1)[matches - IGNORED]
        return AssignResult(len(objects), matches + 1, None, labels)


@MODELS.register_module()
class RetinaHead(dense_heads.RetinaHead):
    """Divides the losses by a moving average of the number of positive anchors, which starts at 100.

    The number is averaged over processes, so that one checkpoint resumes all of them exactly.
    With `test_cfg.clip_after_nms` and a coder that does not clip, boxes are suppressed at their whole size.
    """

    assigner: Any
    divisor: Tensor

    def __init__(self, *args: Any, divisor_momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.divisor_momentum = divisor_momentum
        self.register_buffer("divisor", torch.tensor(100.0))
        if self.train_cfg and is_max_iou(self.assigner):
            self.assigner = ChunkedAssigner(self.assigner)

    def may_stay_new(self, key: str) -> bool:
        return key == "divisor"

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = super().forward_single(x)
        # mmdet builds anchors in the type of the scores, and half precision cannot hold pixel positions.
        return logits.float(), deltas.float()

    def _bbox_post_process(
        self,
        results: InstanceData,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
        img_meta: Any = None,
    ) -> InstanceData:
        results = super()._bbox_post_process(results, cfg, rescale, with_nms, img_meta)
        if not cfg.get("clip_after_nms"):
            return results
        height, width = img_meta["ori_shape" if rescale else "img_shape"][:2]
        results.bboxes = boxes = clip_boxes_to_image(results.bboxes, (height, width))
        return results[(boxes[:, 2:] > boxes[:, :2]).all(1)]

    def get_targets(self, *args: Any, **kwargs: Any) -> tuple:
        labels, label_weights, targets, target_weights, _, *rest = super().get_targets(*args, **kwargs)
        positives = (torch.cat(labels, dim=1) < self.num_classes).sum().clamp(min=1)
        divisor = self.divisor.lerp(reduce_mean(positives.to(self.divisor.dtype)), 1 - self.divisor_momentum)
        if self.training:
            self.divisor.copy_(divisor)
        return labels, label_weights, targets, target_weights, divisor, *rest
