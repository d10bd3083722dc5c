"""The losses of a decode head, as mmseg defines them."""

from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses import CrossEntropyLoss, accuracy
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.ops.resized_cross_entropy import resized_cross_entropy
from densevit.ops.upload import upload

EPS = torch.finfo(torch.float32).eps  # mmseg adds it to divisors, so a crop that is all ignored costs 0


def pixel_losses(head: BaseDecodeHead, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Each loss by name, and `acc_seg`, for logits [B, K, h, w] and labels [B, H, W].

    Full-size logits are made only for a sampler, or for a loss other than mean softmax cross-entropy.
    """
    criteria: list[Any] = (
        list(head.loss_decode) if isinstance(head.loss_decode, nn.ModuleList) else [head.loss_decode]
    )
    full = sampled = right = None
    if head.sampler is not None or not all(_is_cross_entropy(criterion) for criterion in criteria):
        full = F.interpolate(logits, labels.shape[1:], mode="bilinear", align_corners=head.align_corners)
    if head.sampler is not None:
        sampled = head.sampler.sample(full, labels[:, None])

    labelled = labels != head.ignore_index
    results: dict[str, Tensor] = {}
    for criterion in criteria:
        if _is_cross_entropy(criterion):
            classes = labels * labelled
            weights, divisor = _weights(criterion, classes, labelled, logits.shape[1])
            weights = weights if sampled is None else weights * sampled
            total, right = resized_cross_entropy(logits, classes, weights, head.align_corners)
            loss = criterion.loss_weight * total / (divisor + EPS)
        else:
            loss = criterion(full, labels, weight=sampled, ignore_index=head.ignore_index)
        name = criterion.loss_name
        results[name] = results[name] + loss if name in results else loss
    if right is None:
        results["acc_seg"] = accuracy(full, labels, ignore_index=head.ignore_index)
    else:
        results["acc_seg"] = (100 * ((right & labelled).sum() + EPS) / (labelled.sum() + EPS))[None]
    return results


def _is_cross_entropy(criterion: nn.Module) -> bool:
    return (
        type(criterion) is CrossEntropyLoss
        and criterion.reduction == "mean"
        and not (criterion.use_sigmoid or criterion.use_mask)
    )


def _weights(
    criterion: CrossEntropyLoss, classes: Tensor, labelled: Tensor, class_count: int
) -> tuple[Tensor, Tensor | int]:
    """Each pixel's weight, and what the summed loss is divided by."""
    if criterion.class_weight is None:
        return labelled, labelled.sum() if criterion.avg_non_ignore else labelled.numel()
    if len(criterion.class_weight) != class_count:
        raise UserError(f"class_weight has {len(criterion.class_weight)} values for {class_count} classes.")
    # An ignored pixel has no class, and so no weight: this is torch's weighted mean.
    by_class = upload(criterion.class_weight, classes.device)
    weights = by_class[classes] * labelled
    return weights, weights.sum()
