"""Attention of each position to the sliding window around it.

The definition unfolds every window, which takes window**2 times the memory of the keys and values. The fast
path instead lets a small tile of queries share the keys that surround it, so that the work is matrix
products, and does a few tiles at a time, so that they stay in the cache and nothing is kept for backward.
"""

from collections.abc import Iterator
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
    if backend.is_triton(q):
        from densevit.ops.triton.local_attention import LocalAttention

        return LocalAttention.apply(q, k, v, window, relative, masked)

    height, width = q.shape[1:3]
    q, k, v = _pad(q, 0), _pad(k, window // 2), _pad(v, window // 2)
    mask = _tile_mask(height, width, window, masked, q)
    table = None if relative is None else _tile_table(relative)
    # The compiler plans memory itself, and would unroll the loop over parts.
    attend = _attend_tiles if torch.compiler.is_compiling() else _InParts.apply
    return attend(q, k, v, mask, table)[:, :, :height, :width].permute(1, 2, 3, 0, 4)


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


def _tile_table(relative: Tensor) -> Tensor:
    """The relative vector of each query of a tile for each of its keys: heads x queries x d x keys."""
    side = relative.shape[1] + TILE - 1
    padded = F.pad(relative, (0, 0, *[TILE - 1] * 4))
    return padded.unfold(1, side, 1).unfold(2, side, 1).flip(1, 2).flatten(4).flatten(1, 2)


def _tiles(x: Tensor, side: int) -> Tensor:
    """heads x B x H x W x d to heads x B x tile rows x tile columns x side**2 x d."""
    return x.unfold(2, side, TILE).unfold(3, side, TILE).movedim(4, -1).flatten(4, 5)


def _attend_tiles(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, table: Tensor | None) -> Tensor:
    side = TILE + k.shape[2] - q.shape[2]
    queries = _tiles(q, TILE)
    logits = queries @ _tiles(k, side).mT
    logits += mask
    if table is not None:
        logits += (queries.flatten(1, 3).transpose(1, 2) @ table).transpose(1, 2).view_as(logits)
    out = logits.softmax(-1).to(v.dtype) @ _tiles(v, side)
    return out.unflatten(4, (TILE, TILE)).transpose(3, 4).reshape(q.shape)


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


class _InParts(torch.autograd.Function):
    """`_attend_tiles` part by part. The backward pass computes each part again."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, table: Tensor | None) -> Tensor:
        ctx.save_for_backward(q, k, v, mask, table)
        out = torch.empty_like(q)
        for queries, keys, rows in _parts(q, k, mask):
            out[queries] = _attend_tiles(q[queries], k[keys], v[keys], mask[rows], table)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, table = ctx.saved_tensors
        wholes = [q, k, v] if table is None else [q, k, v, table]
        grads = [torch.zeros_like(x) for x in wholes]
        for queries, keys, rows in _parts(q, k, mask):
            indices = (queries, keys, keys, ...)
            parts = [x[i].detach().requires_grad_() for x, i in zip(wholes, indices, strict=False)]
            with torch.enable_grad():
                out = _attend_tiles(*parts[:3], mask[rows], None if table is None else parts[3])
            for whole, i, part in zip(
                grads, indices, torch.autograd.grad(out, parts, grad[queries]), strict=False
            ):
                whole[i] += part
        return *grads[:3], None, None if table is None else grads[3]
