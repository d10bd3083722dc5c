"""The functions of `mmcv._ext`, by name.

mmcv allocates most results itself and passes them in to be filled.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.mmcv_ops import convolutions, psa_mask, sync_bn
from densevit.mmcv_ops.precision import precise, without_autocast
from densevit.ops.carafe import carafe, carafe_gradients
from densevit.ops.deformable_attention import deformable_attention
from densevit.ops.deformable_roi_pool import deformable_roi_pool
from densevit.ops.soft_nms import METHODS, nms_groups, soft_nms

AVERAGE = 1  # mmcv's code for pool_mode="avg"


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes, scores = precise(boxes, scores)
    if offset:  # the far corner names the last pixel inside the box
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores, iou_threshold)


def softnms(
    boxes: Tensor, scores: Tensor, output: Tensor, iou_threshold: float, method: int, **decay: Any
) -> Tensor:
    corners, values = (tensor.detach().numpy() for tensor in precise(boxes, scores))
    kept, lowered = map(torch.from_numpy, soft_nms(corners, values, METHODS[method], iou_threshold, **decay))
    output[: len(kept), :4], output[: len(kept), 4] = boxes[kept], lowered
    return kept


def nms_match(detections: Tensor, iou_threshold: float) -> list[list[int]]:
    rows = precise(detections)[0].numpy()
    return nms_groups(rows[:, :4], rows[:, 4], iou_threshold)


def roi_align_forward(features: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **pool: Any) -> None:
    if pool["pool_mode"] != AVERAGE:
        _refuse("roi_align_forward with pool_mode='max'")
    output.copy_(torch.ops.torchvision.roi_align(*precise(features, rois), *_roi_settings(pool)))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, grad_input: Tensor, **pool: Any
) -> None:
    settings = _roi_settings(pool, *grad_input.shape)
    grad_input.copy_(torch.ops.torchvision._roi_align_backward(*precise(grad_output, rois), *settings))


def _roi_settings(pool: dict[str, Any], *shape: int) -> tuple:
    """mmcv's keywords in torchvision's order. The backward pass also takes the features' `shape`."""
    size = pool["aligned_height"], pool["aligned_width"]
    return pool["spatial_scale"], *size, *shape, pool["sampling_ratio"], pool["aligned"]


def deform_roi_pool_forward(
    features: Tensor, rois: Tensor, offset: Tensor, output: Tensor, **pool: Any
) -> None:
    output.copy_(_deform_roi_pool(features, rois, offset, pool))


def deform_roi_pool_backward(
    grad_output: Tensor, features: Tensor, rois: Tensor, offset: Tensor, *grad_inputs: Tensor, **pool: Any
) -> None:
    inputs = [features, offset] if offset.numel() else [features]
    _fill_gradients(
        lambda x, moves=offset: _deform_roi_pool(x, rois, moves, pool), inputs, grad_output, grad_inputs
    )


def _deform_roi_pool(features: Tensor, rois: Tensor, offset: Tensor, pool: dict[str, Any]) -> Tensor:
    features, rois, offset = precise(features, rois.detach(), offset)
    shape = len(rois), 2, pool["pooled_height"], pool["pooled_width"]
    shifts = pool["gamma"] * offset.reshape(shape) if offset.numel() else offset.new_zeros(shape)
    return deformable_roi_pool(features, rois, shifts, pool["spatial_scale"], pool["sampling_ratio"])


def carafe_forward(features: Tensor, masks: Tensor, *buffers: Tensor, **kernel: int) -> None:
    """The last buffer is the output. The first of any others is the backward pass's `features`."""
    *spare, output = buffers
    if spare:
        spare[0].copy_(features)
    features, masks = precise(features, masks)
    output.copy_(carafe(features, masks, *_carafe_settings(kernel)))


def carafe_backward(
    grad_output: Tensor, features: Tensor, masks: Tensor, *buffers: Tensor, **kernel: int
) -> None:
    grad_output, features, masks = precise(grad_output, features, masks)
    with without_autocast(features):
        grads = carafe_gradients(grad_output, features, masks, *_carafe_settings(kernel))
    for buffer, grad in zip(buffers[-2:], grads, strict=True):
        buffer.copy_(grad)


def _carafe_settings(kernel: dict[str, int]) -> tuple[int, int, int]:
    return kernel["kernel_size"], kernel["group_size"], kernel["scale_factor"]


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
    (logits,) = precise(logits)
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
    def attend(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return deformable_attention(value, shapes.tolist(), locations, weights)

    _fill_gradients(attend, [value, locations, weights], grad_output, grad_inputs)


def _fill_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], grad_output: Tensor, grad_inputs: Sequence[Tensor]
) -> None:
    """mmcv keeps nothing of the forward pass but its inputs, so this repeats it."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        output = function(*inputs)
    grads = torch.autograd.grad(output, inputs, grad_output.to(output.dtype))
    for grad_input, grad in zip(grad_inputs, grads, strict=False):
        grad_input.copy_(grad)


def _refuse(name: str) -> NoReturn:
    raise UserError(
        f"This model needs mmcv's compiled operation {name}, which densevit does not supply. Install "
        "a compiled mmcv (conda-forge has one) and add densevit to it with `pip install --no-deps`."
    )


FUNCTIONS: list[Callable[..., Any]] = [
    *(nms, softnms, nms_match),
    *(roi_align_forward, roi_align_backward, deform_roi_pool_forward, deform_roi_pool_backward),
    *(carafe_forward, carafe_backward, psa_mask.psamask_forward, psa_mask.psamask_backward),
    *(sigmoid_focal_loss_forward, sigmoid_focal_loss_backward),
    *(ms_deform_attn_forward, ms_deform_attn_backward),
    *(convolutions.deform_conv_forward, convolutions.modulated_deform_conv_forward),
    *(convolutions.deform_conv_backward_input, convolutions.deform_conv_backward_parameters),
    convolutions.modulated_deform_conv_backward,
    *(convolutions.masked_im2col_forward, convolutions.masked_col2im_forward),
    *(sync_bn.sync_bn_forward_mean, sync_bn.sync_bn_forward_var, sync_bn.sync_bn_forward_output),
    *(sync_bn.sync_bn_backward_param, sync_bn.sync_bn_backward_data),
]
SUPPLIED = {function.__name__: function for function in FUNCTIONS}
SUPPLIED |= dict(carafe_naive_forward=carafe_forward, carafe_naive_backward=carafe_backward)


def operation(name: str) -> Callable[..., Any]:
    """Our version of an extension function. mmcv looks all of them up on import, so others fail on use."""
    if name.startswith("__"):
        raise AttributeError(name)
    return SUPPLIED.get(name, lambda *args, **kwargs: _refuse(name))
