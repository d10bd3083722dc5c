"""Attention of each position to the sliding window around it.

The definition unfolds every window, which takes window**2 times the memory of the keys and values. The fast
path instead lets a small tile of queries share the keys that surround it, so that the work is matrix
products, and does a few tiles at a time, so that they stay in the cache and nothing is kept for backward.
"""

import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend

TILE = 4
# Elements held at once. A CPU wants them in its cache; a GPU wants few launches.
_CPU_BUDGET, _GPU_BUDGET = 2**19, 2**27


def local_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, relative: Tensor | None = None, masked: bool = True
) -> Tensor:
    """y_i = sum_j softmax_j(q_i . (k_j + relative_(j-i))) v_j, over the j in the window centred on i.

    Args:
        q, k, v: B x H x W x heads x d. Any scale is already in q.
        window: The odd side of the window.
        relative: heads x window x window x d, indexed by the key's place in the window.
        masked: Leaves out places beyond the border. Otherwise their keys and values are zero.
    """
    if relative is not None:
        relative = relative.to(q.dtype)
    k, v = k.to(q.dtype), v.to(q.dtype)
    if backend.is_plain():
        return unfolded_attention(q, k, v, window, relative, masked)
    if backend.uses_kernel(local_attention, q, k, v, window, relative, masked):
        from densevit.ops.triton.local_attention import LocalAttention

        return LocalAttention.apply(q, k, v, window, relative, masked)

    height, width = q.shape[1:3]
    q, k, v = _pad(q, 0), _pad(k, window // 2), _pad(v, window // 2)
    mask = _tile_mask(height, width, window, masked, q)
    table = None if relative is None else _span_table(relative)
    return _Tiled.apply(q, k, v, mask, table)[:, :, :height, :width].permute(1, 2, 3, 0, 4)


def unfolded_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, relative: Tensor | None = None, masked: bool = True
) -> Tensor:
    """The definition."""
    batch, height, width, heads, size = q.shape

    def windows(x: Tensor) -> Tensor:
        """NCHW to N x C x window**2 x HW."""
        return F.unfold(x, window, padding=window // 2).unflatten(1, (-1, window**2))

    keys, values = (windows(x.flatten(3).permute(0, 3, 1, 2)).unflatten(1, (heads, size)) for x in (k, v))
    if relative is not None:
        keys = keys + relative.flatten(1, 2).transpose(1, 2)[..., None]
    logits = (q.flatten(1, 2).permute(0, 2, 3, 1)[:, :, :, None] * keys).sum(2)
    if masked:
        logits = logits.masked_fill(windows(q.new_ones(1, 1, height, width)) == 0, -torch.inf)
    out = (logits.softmax(2)[:, :, None] * values).sum(3).to(q.dtype)
    return out.permute(0, 3, 1, 2).reshape(batch, height, width, heads, size)


def _pad(x: Tensor, border: int) -> Tensor:
    """B x H x W x heads x d to heads x B x H' x W' x d: whole tiles, and a border of zeros around them."""
    below, right = -x.shape[1] % TILE, -x.shape[2] % TILE
    return F.pad(
        x.permute(3, 0, 1, 2, 4), (0, 0, border, border + right, border, border + below)
    ).contiguous()


def _tile_mask(height: int, width: int, window: int, masked: bool, like: Tensor) -> Tensor:
    """0 where a query sees a key, else -inf: tile rows x tile columns x queries x keys."""

    def along(length: int) -> Tensor:
        starts = torch.arange(0, length, TILE, device=like.device)[:, None, None]
        query = starts + torch.arange(TILE, device=like.device)[:, None]
        key = starts + torch.arange(TILE + window - 1, device=like.device) - window // 2
        seen = (key - query).abs() <= window // 2
        if masked:
            # A query that only fills up its tile sees itself, or its softmax would be NaN.
            seen = seen & (((key >= 0) & (key < length)) | (key == query))
        return torch.where(seen, 0.0, -torch.inf).to(like.dtype)

    mask = along(height)[:, None, :, None, :, None] + along(width)[None, :, None, :, None, :]
    return mask.flatten(4).flatten(2, 3)


def _span_table(relative: Tensor) -> Tensor:
    """heads x span x d: the window's rows, as far apart as they lie among a tile's keys."""
    return F.pad(relative, (0, 0, 0, TILE - 1)).flatten(1, 2)[:, : 1 - TILE]


def _spans(logits: Tensor, length: int) -> Tensor:
    """For each query of contiguous tiles, a view of its logits from its window's first key to the last."""
    heads, *_, queries, keys = logits.shape
    tile = queries * keys
    shape = (heads, logits.numel() // (heads * tile), TILE, TILE, length)
    return logits.as_strided(shape, (shape[1] * tile, tile, TILE * keys + math.isqrt(keys), keys + 1, 1))


def _squares(x: Tensor, height: int, width: int) -> Tensor:
    """A view of heads x B x H x W x d as heads x B x tile rows x tile columns x height x width x d."""
    return x.unfold(2, height, TILE).unfold(3, width, TILE).movedim(4, -1)


def _tiles(x: Tensor, side: int) -> Tensor:
    """A copy of each tile's square of this side: heads x B x tile rows x tile columns x side**2 x d."""
    return _squares(x, side, side).contiguous().flatten(4, 5)


def _add_tiles(x: Tensor, tiles: Tensor) -> None:
    """The transpose of `_tiles`. The squares overlap, so they are added in pieces that do not."""
    rows, columns, side = *tiles.shape[2:4], math.isqrt(tiles.shape[4])
    for top, strip in zip(count(0, TILE), tiles.unflatten(4, (side, side)).split(TILE, 4)):
        for left, piece in zip(count(0, TILE), strip.split(TILE, 5)):
            _squares(x[:, :, top:, left:], *piece.shape[4:6])[:, :, :rows, :columns].add_(piece)


def _weights(queries: Tensor, keys: Tensor, mask: Tensor, table: Tensor | None) -> Tensor:
    logits = (queries @ keys.mT).add_(mask)
    if table is not None:
        spans = _spans(logits, table.shape[1])
        spans += (queries.flatten(1, 4) @ table.mT).view(spans.shape)
    return logits.softmax(-1)


def _parts(q: Tensor, k: Tensor, mask: Tensor) -> Iterator[tuple[Any, Any, slice]]:
    """Indices into the queries, the keys and the mask: some images, or some rows of tiles of one."""
    heads, batch, height, _, size = q.shape
    rows, columns, queries, keys = mask.shape
    budget = _CPU_BUDGET if q.is_cpu else _GPU_BUDGET
    step = max(budget // (heads * columns * keys * 2 * (queries + size)), 1)
    group = max(step // rows, 1)
    for image in range(0, batch, group):
        images = (slice(None), slice(image, image + group))
        for row in range(0, rows, step):
            top, bottom = row * TILE, (row + step) * TILE
            yield (
                (*images, slice(top, bottom)),
                (*images, slice(top, bottom + k.shape[2] - height)),
                slice(row, row + step),
            )


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, table: Tensor | None) -> Tensor:
    out, side = torch.zeros_like(q), TILE + k.shape[2] - q.shape[2]
    with torch.autocast(q.device.type, enabled=False):
        for own, around, rows in _parts(q, k, mask):
            weights = _weights(_tiles(q[own], TILE), _tiles(k[around], side), mask[rows], table)
            _add_tiles(out[own], weights @ _tiles(v[around], side))
    return out


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, table: Tensor | None
) -> list[Tensor]:
    """The gradients of q, k, v and any table."""
    grads = [torch.zeros_like(x) for x in (q, k, v, table) if x is not None]
    side, dtable = TILE + k.shape[2] - q.shape[2], torch.zeros(())
    with torch.autocast(q.device.type, enabled=False):
        for own, around, rows in _parts(q, k, mask):
            queries, keys, dout = _tiles(q[own], TILE), _tiles(k[around], side), _tiles(grad[own], TILE)
            weights = _weights(queries, keys, mask[rows], table)
            _add_tiles(grads[2][around], weights.mT @ dout)
            dlogits = torch.ops.aten._softmax_backward_data(
                dout @ _tiles(v[around], side).mT, weights, -1, q.dtype
            )
            dqueries = dlogits @ keys
            _add_tiles(grads[1][around], dlogits.mT @ queries)
            if table is not None:
                dspans = _spans(dlogits, table.shape[1]).flatten(1, 3)
                dqueries.flatten(1, 4).baddbmm_(dspans, table)
                # Half precision would lose the later parts of a long sum.
                part = dspans.mT @ queries.flatten(1, 4)
                dtable = dtable + part.to(torch.promote_types(part.dtype, torch.float32))
            _add_tiles(grads[0][own], dqueries)
    if table is not None:
        grads[3].copy_(dtable)
    return grads


# The compiler would unroll the loops over parts, so it gets them as operators that it does not look into.
_forward_operator = torch.library.custom_op("densevit::local_attention", _forward, mutates_args=())
_forward_operator.register_fake(lambda q, *rest: torch.empty_like(q))
_backward_operator = torch.library.custom_op("densevit::local_attention_backward", _backward, mutates_args=())
_backward_operator.register_fake(
    lambda grad, q, k, v, mask, table: [torch.empty_like(x) for x in (q, k, v, table) if x is not None]
)


class _Tiled(torch.autograd.Function):
    """Keeps only its inputs: the backward pass computes each part's weights again."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, table: Tensor | None) -> Tensor:
        ctx.save_for_backward(q, k, v, mask, table)
        return (_forward_operator if torch.compiler.is_compiling() else _forward)(q, k, v, mask, table)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = (_backward_operator if torch.compiler.is_compiling() else _backward)(grad, *ctx.saved_tensors)
        return *grads[:3], None, grads[3] if len(grads) > 3 else None
