"""Cross-entropy of logits that are first enlarged to the labels' size, which is never held whole."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.resampling import Band, bands, resize_matrix, resize_tile, tile_side


def resized_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Computes in float32 at least.

    Args:
        logits: [B, K, h, w].
        labels: [B, H, W], each from 0 to K - 1.
        weights: [B, H, W], with zero for pixels to ignore.

    Returns:
        The weighted sum of the pixels' losses, and [B, H, W] telling where no class outscores the label.
    """
    weights = weights.to(torch.promote_types(logits.dtype, torch.float32))
    if backend.uses_kernel(resized_cross_entropy, logits, labels, weights, align_corners):
        from densevit.ops.triton.resized_cross_entropy import cross_entropy

        return cross_entropy(logits, labels, weights, align_corners)
    logits = logits.to(weights.dtype)
    if backend.is_plain():
        full = F.interpolate(logits, labels.shape[1:], mode="bilinear", align_corners=align_corners)
        losses = F.cross_entropy(full, labels, reduction="none")
        return (losses * weights).sum(), full.gather(1, labels[:, None])[:, 0] == full.amax(1)
    return _Tiled.apply(logits, labels, weights, align_corners)


class _Tiled(torch.autograd.Function):
    """Takes the gradient together with the loss, and keeps only that."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        compute = _opaque if torch.compiler.is_compiling() else _by_tiles
        loss, right, gradient = compute(logits, labels, weights, align_corners)
        ctx.save_for_backward(gradient)
        ctx.mark_non_differentiable(right)
        return loss, right

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * grad, None, None, None


def _by_tiles(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the right pixels and the gradient."""
    axes = list(zip(logits.shape[2:], labels.shape[1:], strict=True))
    down, across = (resize_matrix(*axis, align_corners, logits.dtype, logits.device) for axis in axes)
    row_bands, column_bands = (_bands(*axis, align_corners, tile_side(logits)) for axis in axes)
    source = logits.permute(2, 0, 1, 3).contiguous()  # [h, B, K, w]
    labels, weights = labels.transpose(0, 1)[:, :, None], weights.transpose(0, 1)[:, :, None]  # [H, B, 1, W]
    margins, sums, gradient = torch.empty_like(weights), torch.empty_like(weights), torch.zeros_like(source)
    with torch.autocast(logits.device.type, enabled=False):
        for rows, source_rows in row_bands:
            for columns, source_columns in column_bands:
                tile, origin = (rows, ..., columns), (source_rows, ..., source_columns)
                matrices = down[rows, source_rows], across[columns, source_columns]
                z = resize_tile(source[origin], *matrices)
                margins[tile] = z.sub_(z.amax(2, keepdim=True)).gather(2, labels[tile])
                # Far below the maximum, exp gives denormals, which slow a CPU and change nothing.
                sums[tile] = z.clamp_(min=-50).exp_().sum(2, keepdim=True)
                z.mul_(weights[tile] / sums[tile]).scatter_add_(2, labels[tile], -weights[tile])
                narrow = (matrices[0].T @ z.flatten(1)).view(-1, *z.shape[1:])
                gradient[origin].add_(narrow @ matrices[1])
    loss = (weights * (sums.log_() - margins)).sum()
    right = (margins == 0)[:, :, 0].transpose(0, 1).contiguous()
    return loss, right, torch.empty_like(logits).copy_(gradient.permute(1, 2, 0, 3))


@lru_cache(maxsize=64)
def _bands(source: int, target: int, align_corners: bool, height: int) -> list[Band]:
    return bands(resize_matrix(source, target, align_corners, torch.float64), height)


# The compiler would unroll the tiles, so it gets them as one operation.
_opaque = torch.library.custom_op("densevit::tiled_cross_entropy", _by_tiles, mutates_args=())


@_opaque.register_fake
def _(logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool) -> tuple[Tensor, Tensor, Tensor]:
    return logits.new_empty(()), labels.new_empty(labels.shape, dtype=torch.bool), torch.empty_like(logits)
