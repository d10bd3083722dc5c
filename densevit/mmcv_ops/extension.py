"""The functions of `mmcv._ext`, by name.

mmcv allocates most results itself and passes them in to be filled. Half-precision inputs are computed in
float32, since they hold positions or probabilities.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.ops.deformable_attention import deformable_attention

AVERAGE = 1  # mmcv's code for pool_mode="avg"


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes, scores = _precise(boxes, scores)
    if offset:  # the far corner names the last pixel inside the box
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores, iou_threshold)


def roi_align_forward(features: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **pool: Any) -> None:
    if pool["pool_mode"] != AVERAGE:
        _refuse("roi_align_forward with pool_mode='max'")
    output.copy_(torch.ops.torchvision.roi_align(*_precise(features, rois), *_roi_settings(pool)))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, grad_input: Tensor, **pool: Any
) -> None:
    settings = _roi_settings(pool, *grad_input.shape)
    grad_input.copy_(torch.ops.torchvision._roi_align_backward(*_precise(grad_output, rois), *settings))


def _roi_settings(pool: dict[str, Any], *shape: int) -> tuple:
    """mmcv's keywords in torchvision's order. The backward pass also takes the features' `shape`."""
    size = pool["aligned_height"], pool["aligned_width"]
    return pool["spatial_scale"], *size, *shape, pool["sampling_ratio"], pool["aligned"]


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    margin, _, factor = _focal_terms(logits, labels, weight, alpha)
    output.copy_(-factor * torch.sigmoid(-margin) ** gamma * F.logsigmoid(margin))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    margin, sign, factor = _focal_terms(logits, labels, weight, alpha)
    wrong = torch.sigmoid(-margin)
    slope = wrong**gamma * (gamma * torch.sigmoid(margin) * F.logsigmoid(margin) - wrong)
    grad_input.copy_(factor * sign * slope)


def _focal_terms(logits: Tensor, labels: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, ...]:
    """The logit of the right answer, the sign that gives it, and each element's weight.

    A label equal to the number of classes is the background, whose weight is 1.
    """
    (logits,) = _precise(logits)
    positive = (labels[:, None] == torch.arange(logits.shape[1], device=logits.device)).to(logits.dtype)
    sign = 2 * positive - 1
    factor = alpha * positive + (1 - alpha) * (1 - positive)
    if weight.numel():
        factor = factor * F.pad(weight, (0, 1), value=1)[labels, None]
    return logits * sign, sign, factor


def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    with torch.enable_grad():  # so that a trial of the kernel covers the gradients that will be asked for
        return deformable_attention(value, shapes.tolist(), locations, weights).detach()


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *grad_inputs: Tensor,
    im2col_step: int,
) -> None:
    inputs = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
    with torch.enable_grad():
        output = deformable_attention(inputs[0], shapes.tolist(), *inputs[1:])
    grads = torch.autograd.grad(output, inputs, grad_output.to(output.dtype))
    for grad_input, grad in zip(grad_inputs, grads, strict=True):
        grad_input.copy_(grad)


def _precise(*tensors: Tensor) -> list[Tensor]:
    """The tensors in one type: float64 if any has it, else float32."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.to(dtype) for tensor in tensors]


def _refuse(name: str) -> NoReturn:
    raise UserError(
        f"This model needs mmcv's compiled operation {name}, which densevit does not supply. Install "
        "a compiled mmcv (conda-forge has one) and add densevit to it with `pip install --no-deps`."
    )


SUPPLIED: dict[str, Callable[..., Any]] = {
    "nms": nms,
    "roi_align_forward": roi_align_forward,
    "roi_align_backward": roi_align_backward,
    "sigmoid_focal_loss_forward": sigmoid_focal_loss_forward,
    "sigmoid_focal_loss_backward": sigmoid_focal_loss_backward,
    "ms_deform_attn_forward": ms_deform_attn_forward,
    "ms_deform_attn_backward": ms_deform_attn_backward,
}


def operation(name: str) -> Callable[..., Any]:
    """Our version of an extension function. mmcv looks all of them up on import, so others fail on use."""
    if name.startswith("__"):
        raise AttributeError(name)
    return SUPPLIED.get(name, lambda *args, **kwargs: _refuse(name))
