"""The gradients of weighted sums of a table's rows. torch's own first sort all the indices."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from scipy.sparse import csc_array
from torch import Tensor
from torch.autograd.function import once_differentiable

SUM = 0  # embedding_bag's code for mode="sum"


class WeightedRows(torch.autograd.Function):
    """Runs `sums`, which adds share * table[first + shift] over the shifts and the columns of `first`."""

    @staticmethod
    def forward(
        ctx: Any, sums: Callable, table: Tensor, first: Tensor, shifts: Sequence[int], *shares: Tensor
    ) -> Tensor:
        ctx.save_for_backward(table, first, *shares)
        ctx.shifts = shifts
        return sums(table.detach(), first, shifts, [share.detach() for share in shares])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, first, *shares = (tensor.detach() for tensor in ctx.saved_tensors)
        grad, indices = grad.detach().contiguous(), first.flatten()
        starts = torch.arange(0, len(indices) + 1, first.shape[1], dtype=first.dtype)
        owners = torch.arange(len(first), dtype=first.dtype)[:, None].expand_as(first).flatten()
        by_share = [
            torch.ops.aten._embedding_bag_per_sample_weights_backward(
                grad, table[shift:], indices, starts[:-1], owners, SUM
            ).view_as(first)
            for shift in ctx.shifts
        ]

        def spread(shift: int, share: Tensor) -> np.ndarray:
            entries = share.flatten().numpy(), indices.numpy(), starts.numpy()
            return csc_array(entries, shape=(len(table) - shift, len(first))) @ grad.numpy()

        by_table = torch.zeros_like(table)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for shift, part in zip(ctx.shifts, pool.map(spread, ctx.shifts, shares), strict=True):
                by_table[shift:] += torch.from_numpy(part)
        return None, by_table, None, None, *by_share
