"""mmcv's deformable convolutions, which torchvision computes, and its masked convolution."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.mmcv_ops.precision import precise, without_autocast

# Each kind's keywords, in torchvision's order.
PLAIN = ("dH", "dW", "padH", "padW", "dilationH", "dilationW", "group", "deformable_group")
MODULATED = ("stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w", *PLAIN[-2:])


def deform_conv_forward(
    x: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *buffers: Tensor, **conv: Any
) -> None:
    output.copy_(_convolve(x, weight, offset, None, None, [conv[key] for key in PLAIN]))


def deform_conv_backward_input(
    x: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_x: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    buffer: Tensor,
    **conv: Any,
) -> None:
    """torchvision gives all gradients at once. The weight's waits in `buffer`, which mmcv passes on."""
    grads = _gradients(grad, x, weight, offset, None, [conv[key] for key in PLAIN])
    grad_x.copy_(grads[0])
    buffer.resize_(weight.shape).copy_(grads[1])
    grad_offset.copy_(grads[2])


def deform_conv_backward_parameters(
    x: Tensor, offset: Tensor, grad: Tensor, grad_weight: Tensor, buffer: Tensor, ones: Tensor, **conv: Any
) -> None:
    if not buffer.numel():  # the weight's gradient does not depend on the weight
        buffer = _gradients(grad, x, grad_weight, offset, None, [conv[key] for key in PLAIN])[1]
    grad_weight.add_(buffer, alpha=conv["scale"])


def modulated_deform_conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    buffer: Tensor,
    **conv: Any,
) -> None:
    offset, mask = _as_read(offset, output), _as_read(mask, output)
    settings = [conv[key] for key in MODULATED]
    output.copy_(_convolve(x, weight, offset, mask, bias if conv["with_bias"] else None, settings))


def modulated_deform_conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    *rest: Tensor,
    **conv: Any,
) -> None:
    _, grad_x, grad_weight, grad_bias, grad_offset, grad_mask, grad = rest
    offset, mask = _as_read(offset, grad), _as_read(mask, grad)
    grads = _gradients(grad, x, weight, offset, mask, [conv[key] for key in MODULATED])
    grad_x.copy_(grads[0])
    grad_weight.copy_(grads[1])
    for whole, part in ((grad_offset, grads[2]), (grad_mask, grads[3])):
        unread = whole.shape[1:].numel() - part.shape[1:].numel()
        whole.copy_(F.pad(part.flatten(1), (0, unread)).view(whole.shape))
    if conv["with_bias"]:
        grad_bias.copy_(grads[4])


def _as_read(x: Tensor, output: Tensor) -> Tensor:
    """mmcv reads each image's first numbers as maps of the output's size, whatever their own.

    DyHead gives it larger maps, and its published weights were trained so.
    """
    shape = x.shape[1:2] + output.shape[2:]
    if x.shape[1:].numel() < shape.numel():
        raise UserError(
            f"A deformable convolution has offsets for {tuple(x.shape[2:])} pixels and an output of "
            f"{tuple(output.shape[2:])}. Give the layer that predicts them the same stride and padding."
        )
    return x.flatten(1)[:, : shape.numel()].unflatten(1, shape)


def _operands(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    mask = x.new_zeros(len(x), 1) if mask is None else mask
    return precise(x, weight, offset, mask, x.new_zeros(len(weight)) if bias is None else bias)


def _convolve(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor | None, settings: list[int]
) -> Tensor:
    operands = _operands(x, weight, offset, mask, bias)
    with without_autocast(x):
        return torch.ops.torchvision.deform_conv2d(*operands, *settings, mask is not None)


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, settings: list[int]
) -> tuple[Tensor, ...]:
    """Those of the input, weight, offset, mask and bias."""
    grad, *operands = precise(grad, *_operands(x, weight, offset, mask, None))
    with without_autocast(x):
        grads = torch.ops.torchvision._deform_conv2d_backward(grad, *operands, *settings, mask is not None)

    # Exactly one pixel before the map, mmcv takes the slope outside and torchvision that inside. Every layer
    # has such samples when training starts, as its offsets are zero.
    moves = operands[2].unflatten(1, (-1, *weight.shape[2:], 2))
    outside = []
    for axis in (0, 1):
        stride, padding, dilation = settings[axis:6:2]
        taps, pixels = (torch.arange(tensor.shape[2 + axis], device=x.device) for tensor in (weight, grad))
        starts = taps[:, None] * dilation + pixels * stride - padding
        outside.append(
            moves[:, :, :, :, axis] + starts[:, None, :, None].movedim((0, 2), (axis, 2 + axis)) <= -1
        )
    grads[2].view(moves.shape).masked_fill_((outside[0] | outside[1]).unsqueeze(4), 0)
    return grads


def masked_im2col_forward(
    x: Tensor,
    rows: Tensor,
    columns: Tensor,
    output: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    padded = F.pad(x[0], (pad_w, kernel_w - 1, pad_h, kernel_h - 1))
    windows = padded.unfold(1, kernel_h, 1).unfold(2, kernel_w, 1).permute(0, 3, 4, 1, 2)
    output.copy_(windows[..., rows, columns].flatten(0, 2))


def masked_col2im_forward(
    values: Tensor, rows: Tensor, columns: Tensor, output: Tensor, **shape: int
) -> None:
    output[0, :, rows, columns] = values.to(output.dtype)
