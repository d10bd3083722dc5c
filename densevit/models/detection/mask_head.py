"""mmdet's mask head, computing only the class that each RoI has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmdet.models import roi_heads
from mmdet.structures.mask import BitmapMasks
from mmdet.structures.mask.mask_target import mask_target_single
from torch import Tensor
from torch.nn.modules.utils import _pair

from densevit.ops.linear import linear
from densevit.ops.paste_masks import paste_masks
from densevit.ops.upload import upload
from densevit.registry import MODELS


@MODELS.register_module()
class FCNMaskHead(roi_heads.FCNMaskHead):
    """Adds `logits_for`, which `densevit.StandardRoIHead` calls, and pastes masks by two small products."""

    compiled_methods = ("logits_for",)

    def logits_for(self, x: Tensor, labels: Tensor) -> Tensor:
        """What `forward` gives for each RoI's label, [RoIs, 1, height, width], in float32."""
        if self.class_agnostic:
            labels = torch.zeros_like(labels)
        if self.upsample_method != "deconv" or self.predictor_cfg["type"] != "Conv":
            return _of_labels(self(x), labels).float()
        for conv in self.convs:
            x = conv(x)
        # The transposed conv's blocks do not overlap, so it is a linear layer. Only the logits are shuffled.
        count, _, height, width = x.shape
        scale, channels = self.scale_factor, self.conv_out_channels
        weight = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
        hidden = linear(x.permute(0, 2, 3, 1), weight, self.upsample.bias.repeat(scale**2)).relu_()
        hidden = hidden.reshape(count, height * width * scale**2, channels)
        logits = (hidden @ self.conv_logits.weight.flatten(1)[labels, :, None]).float()
        logits = logits + self.conv_logits.bias[labels, None, None]
        logits = logits.view(count, height, width, scale, scale).transpose(2, 3)
        return logits.reshape(count, 1, height * scale, width * scale)

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: Mapping[str, Any],
        rcnn_test_cfg: Any,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> Tensor:
        """Takes logits for all classes, or from `logits_for`. As in mmdet, it rescales `bboxes` in place."""
        masks = upload(mask_preds, bboxes.device)
        if masks.shape[1] > 1:
            masks = _of_labels(masks, labels)
        masks = masks[:, 0].detach().float()
        (height, width), (x_scale, y_scale) = img_meta["ori_shape"][:2], img_meta["scale_factor"]
        if rescale:
            bboxes /= upload([x_scale, y_scale] * 2, bboxes.device, bboxes.dtype)
        else:
            height, width = round(height * y_scale), round(width * x_scale)
        probabilities = masks if activate_map else masks.sigmoid()
        return paste_masks(probabilities, bboxes.detach(), height, width, rcnn_test_cfg["mask_thr_binary"])


def mask_targets(boxes: Tensor, matched: Tensor, masks: Any, train_cfg: Any, device: torch.device) -> Tensor:
    """One image's object masks, cut to the boxes that match them. `boxes` and `matched` are on the host.

    mmdet uploads a whole mask for each box. We upload, from pinned memory, what an object's boxes read.
    """
    if not isinstance(masks, BitmapMasks) or len(boxes) == 0:
        return upload(mask_target_single(boxes.clone(), matched, masks, train_cfg), device)
    corners = boxes.numpy().clip(0, [masks.width, masks.height] * 2)
    objects, places = np.unique(matched.numpy(), return_inverse=True)
    bitmaps = torch.zeros(len(objects), 1, masks.height, masks.width, device=device)
    for place, index in enumerate(objects):
        own = corners[places == place].astype(int)
        (left, top), (right, bottom) = np.maximum(own[:, :2].min(0) - 1, 0), own[:, 2:].max(0) + 2
        window = masks.masks[index, top:bottom, left:right]
        staged = torch.empty(window.shape, dtype=torch.uint8, pin_memory=bitmaps.is_cuda)
        staged.numpy()[:] = window
        bitmaps[place, 0, top:bottom, left:right] = upload(staged, device)
    rois = upload(np.column_stack([places, corners]), device, bitmaps.dtype)
    cut = torch.ops.torchvision.roi_align(bitmaps, rois, 1.0, *_pair(train_cfg["mask_size"]), 0, True)[:, 0]
    return cut if train_cfg.get("soft_mask_target", False) else (cut >= 0.5).float()


def _of_labels(logits: Tensor, labels: Tensor) -> Tensor:
    return logits[torch.arange(len(labels), device=labels.device), labels, None]
