"""LayerNorm and the Linears after it, keeping for the backward pass only what is dear to recompute."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.cache_bands import cache_bands
from densevit.ops.linear import linear

Affine = tuple[Tensor, Tensor]  # weight and bias

aten = torch.ops.aten


def normed_linear(x: Tensor, eps: float, norm: Affine, first: Affine, second: Affine | None = None) -> Tensor:
    """first(LayerNorm(x)) on the last axis, or second(GELU(that)).

    The outputs of the norm and of the GELU are not kept, which halves an MLP's saved activations.
    """
    if backend.is_plain() or torch.compiler.is_compiling():  # the compiler decides what to keep
        y = F.linear(F.layer_norm(x, x.shape[-1:], *norm, eps), *first)
        return F.linear(F.gelu(y), *second) if second else y
    device = x.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    linears = (*first, *(second or ()))
    y = _NormedLinear.apply(x.flatten(0, -2), eps, dtype, torch.is_grad_enabled(), *norm, *linears)
    return y.unflatten(0, x.shape[:-1])


class _NormedLinear(torch.autograd.Function):
    """Normalises in the parameters' precision and multiplies in `dtype`, as autocast would."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, eps: float, dtype: torch.dtype, recording: bool, *parameters: Tensor
    ) -> Tensor:
        scale, shift = parameters[:2]
        weight, bias, *second = (parameter.to(dtype) for parameter in parameters[2:])
        out, hiddens = None, []
        # Each band reads all the weights, so short bands of wide layers would lose more than they gain.
        ctx.bands = cache_bands(len(x), len(weight), x.device, least=1024)
        for band in ctx.bands:
            normed = F.layer_norm(x[band].to(scale.dtype), scale.shape, scale, shift, eps)
            y = linear(normed.to(dtype), weight, bias)
            if second:
                if recording and any(ctx.needs_input_grad):
                    hiddens.append(y)
                y = linear(F.gelu(y), *second)
            out = _put(out, band, y, len(x))
        ctx.eps = eps
        ctx.save_for_backward(x, scale, shift, weight, second[0] if second else None, *hiddens)
        assert out is not None
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, shift, weight, second, *hiddens = ctx.saved_tensors
        grad_x = None
        totals: list[Tensor] = []
        for index, band in enumerate(ctx.bands):
            grad = grad_out[band]
            grads: list[Tensor] = []
            if hiddens:
                grad, *grads = _linear_gradients(grad, F.gelu(hiddens[index]), second)
                grad = aten.gelu_backward(grad, hiddens[index])
            rows = x[band].to(scale.dtype)
            normed, mean, rstd = torch.native_layer_norm(rows, scale.shape, scale, shift, ctx.eps)
            grad, *first_grads = _linear_gradients(grad, normed.to(grad.dtype), weight)
            grad, *norm_grads = aten.native_layer_norm_backward(
                grad.to(scale.dtype), rows, scale.shape, mean, rstd, scale, shift, [True] * 3
            )
            grad_x = _put(grad_x, band, grad, len(x))
            grads = [*norm_grads, *first_grads, *grads]
            if totals:
                torch._foreach_add_(totals, grads)
            else:
                totals = [part.to(scale.dtype) for part in grads]
        return grad_x, None, None, None, *totals


def _linear_gradients(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those of a Linear's input, weight and bias."""
    if not (x.is_cpu and x.dtype == torch.float32):
        return grad @ weight, grad.T @ x, grad.sum(0)
    # As a convolution, like `linear`. oneDNN's weight gradient is far slower for a column than for a row.
    grad, x = (rows.contiguous().view(1, 1, *rows.shape).permute(0, 3, 1, 2) for rows in (grad, x))
    grad_x, grad_weight, grad_bias = aten.convolution_backward(
        grad, x, weight[:, :, None, None], [len(weight)], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3
    )
    return grad_x[0, :, 0].T, grad_weight.flatten(1), grad_bias


def _put(whole: Tensor | None, band: slice, part: Tensor, rows: int) -> Tensor:
    """Writes one band of a result, which the first band allocates and an only band is."""
    if whole is None:
        if len(part) == rows:
            return part
        whole = part.new_empty(rows, part.shape[1])
    whole[band] = part
    return whole
