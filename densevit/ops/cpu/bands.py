"""Splits work into bands whose temporaries stay in a CPU's cache."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from densevit.ops import backend

# Elements per thread. Larger temporaries also come as fresh pages, which cost more than their arithmetic.
BAND_ELEMENTS = 2**19
LEAST_TOKENS = 1024  # each band reads all the weights


def cache_bands(count: int, elements_each: int, least: int = 1) -> list[slice]:
    """Even slices of `count` items, of about `least` items or more."""
    size = max(BAND_ELEMENTS * torch.get_num_threads() // elements_each, least)
    bands = max(count // size, 1)
    return [slice(count * band // bands, count * (band + 1) // bands) for band in range(bands)]


def in_bands(halo: int = 0) -> Callable:
    """Lets a CPU run an MLP's `forward` on B x H x W x C tokens a band of rows at a time.

    `halo` is how many rows above and below an output reads. Hooks on the layers get whole tensors.
    """

    def decorate(forward: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
        @wraps(forward)
        def banded(mlp: Any, x: Tensor) -> Tensor:
            # MPViT's tokens have an axis of paths too, and its grouped products lose by bands.
            if not backend.is_eager_cpu(x) or x.ndim != 4 or any(map(is_hooked, mlp.children())):
                return forward(mlp, x)
            per_row = x.shape[2] * mlp.fc1.out_features
            least = 20 if halo else -(-LEAST_TOKENS // x.shape[2])
            groups = cache_bands(len(x), x.shape[1] * per_row, -(-least // x.shape[1]))
            rows = cache_bands(x.shape[1], per_row, least)  # several only if groups are single images
            if len(groups) == len(rows) == 1:
                return forward(mlp, x)
            each = partial(_with_halo, partial(forward, mlp), halo)
            pieces = [piece for group in _split(x, groups, 0) for piece in each(_split(group, rows, 1))]
            return torch.cat([piece.flatten(0, 1) for piece in pieces]).view(x.shape)

        return banded

    return decorate


def is_hooked(layer: Any) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


def _with_halo(function: Callable[[Tensor], Tensor], halo: int, bands: Sequence[Tensor]) -> Iterator[Tensor]:
    for index, band in enumerate(bands):
        if not halo:
            yield function(band)
            continue
        above = [neighbour[:, -halo:] for neighbour in bands[max(index - 1, 0) : index]]
        below = [neighbour[:, :halo] for neighbour in bands[index + 1 : index + 2]]
        yield function(torch.cat([*above, band, *below], 1)).narrow(1, halo * len(above), band.shape[1])


def _split(x: Tensor, bands: Sequence[slice], axis: int) -> Sequence[Tensor]:
    # Slices would each cost a gradient of the whole size.
    return x.split([band.stop - band.start for band in bands], axis)
