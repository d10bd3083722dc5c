"""Costs and losses of masks, taken at sampled points (Cheng et al., 2022, section 3.3)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Masks(NamedTuple):
    """Predicted masks, as factors: a pixel's logit is a query's embedding . the pixel's features + bias.

    Only the masks of matched queries are ever multiplied out.
    """

    embeddings: Tensor  # (layers, batch, queries, channels)
    features: Sequence[Tensor]  # for each layer, (batch, channels, rows, columns)
    points: int  # how many are sampled of a mask
    bias: Tensor | None = None  # (layers, batch, queries)
    nearest: bool = False  # reads true masks at the nearest pixel, and not bilinearly
    border: bool = False  # past the centres of its outer pixels, a mask keeps its value and does not fade
    oversampling: float = 3.0  # the loss draws this many times `points` as candidates,
    uncertain_share: float = 0.75  # and takes this share of its points from the least certain of them


@torch.no_grad()
def mask_costs(masks: Masks, truth: Tensor, images: Tensor, per_image: Sequence[int]) -> Tensor:
    """(2, objects, layers, queries): cross-entropy and dice, at points that the masks of an image share."""
    objects, by_layer = torch.arange(len(truth), device=truth.device), []
    with torch.autocast(truth.device.type, enabled=False):
        for layer, features in enumerate(masks.features):
            points = torch.rand(len(features), masks.points, 2, device=features.device)
            logits = masks.embeddings[layer].float() @ _sample(features.float(), points, masks)
            if masks.bias is not None:  # which may fade at the edge, with all else
                ones = logits.new_ones(len(points), 1, *features.shape[2:])
                logits.addcmul_(masks.bias[layer, :, :, None].float(), _sample(ones, points, masks))
            wanted = _read(truth, objects, points[images], masks).split(list(per_image))
            by_layer.append(torch.cat(list(map(_pair_costs, logits, wanted)), dim=1))
    return torch.stack(by_layer, dim=2)


def _pair_costs(logits: Tensor, wanted: Tensor) -> Tensor:
    """(queries, points) and (objects, points) to (2, objects, queries)."""
    entropy = (F.softplus(logits).sum(1) - wanted @ logits.T) / logits.shape[1]
    found = logits.sigmoid()
    return torch.stack([entropy, _dice(wanted @ found.T, wanted.sum(1, keepdim=True) + found.sum(1))])


def mask_losses(
    masks: Masks, truth: Tensor, objects: Tensor, matched: Tensor, pairs: Sequence[int]
) -> Tensor:
    """(2, layers, pairs): the cross-entropy and dice of each match.

    `objects` and `matched` are (layers, pairs), with queries counted through the batch. The pairs come image
    after image, and `pairs` says how many each has.
    """
    embeddings = masks.embeddings.flatten(1, 2).take_along_dim(matched[..., None], dim=1)
    by_layer = []
    for layer, (chosen, features) in enumerate(zip(embeddings, masks.features, strict=True)):
        products = map(torch.matmul, chosen.split(list(pairs)), features.flatten(2))
        maps = torch.cat(list(products)).float().unflatten(1, (1, *features.shape[2:]))
        if masks.bias is not None:
            maps = maps + masks.bias[layer].flatten()[matched[layer], None, None, None]
        points = _uncertain_points(maps.detach(), masks)
        logits, wanted = _sample(maps, points, masks)[:, 0], _read(truth, objects[layer], points, masks)
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)
        found = logits.sigmoid()
        by_layer.append(torch.stack([entropy, _dice((found * wanted).sum(1), (found + wanted).sum(1))]))
    return torch.stack(by_layer, dim=1)


def _dice(overlap: Tensor, total: Tensor) -> Tensor:
    return 1 - (2 * overlap + 1) / (total + 1)


def _uncertain_points(maps: Tensor, masks: Masks) -> Tensor:
    """(masks, points, 2): mostly where a logit is near zero, and the rest anywhere."""
    uncertain = int(masks.uncertain_share * masks.points)
    candidates = torch.rand(len(maps), int(masks.points * masks.oversampling), 2, device=maps.device)
    best = _sample(maps, candidates, masks)[:, 0].abs().topk(uncertain, largest=False, sorted=False).indices
    anywhere = torch.rand(len(maps), masks.points - uncertain, 2, device=maps.device)
    return torch.cat([candidates.take_along_dim(best[..., None], dim=1), anywhere], dim=1)


def _sample(maps: Tensor, points: Tensor, masks: Masks) -> Tensor:
    """(N, channels, rows, columns) at (N, points, 2) fractions x and y, to (N, channels, points)."""
    padding = "border" if masks.border else "zeros"
    return F.grid_sample(maps, 2 * points[:, None] - 1, padding_mode=padding, align_corners=False)[:, :, 0]


def _read(truth: Tensor, objects: Tensor, points: Tensor, masks: Masks) -> Tensor:
    """`_sample` for the true masks of `objects`, which are too large to be copied or turned into floats."""
    columns, rows = _taps(points[..., 0], truth.shape[2], masks), _taps(points[..., 1], truth.shape[1], masks)
    parts = [truth[objects[:, None], y, x] * (down * across) for x, across in columns for y, down in rows]
    return sum(parts[1:], parts[0])


def _taps(fractions: Tensor, size: int, masks: Masks) -> list[tuple[Tensor, Tensor | float]]:
    """Along one axis: the pixels that each point reads, and their shares."""
    position = fractions * size - 0.5
    if masks.border or masks.nearest:
        position = position.clamp(0, size - 1)
    if masks.nearest:
        return [(position.round().long(), 1.0)]
    before = position.floor()
    after, beyond = before + 1, position - before
    return [
        (before.clamp(min=0).long(), (1 - beyond) * (before >= 0)),
        (after.clamp(max=size - 1).long(), beyond * (after < size)),
    ]
