"""Resize and argmax in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from densevit.ops.upload import upload


def argmax(logits: Tensor, down: Tensor, across: Tensor) -> Tensor:
    classes, _, w = logits.shape
    labels = logits.new_empty(len(down), len(across), dtype=torch.int64)
    _argmax[(triton.cdiv(labels.numel(), 64),)](
        logits.permute(1, 2, 0).contiguous(), labels, labels.numel(), len(across), w, classes,
        *_taps(down, logits.device), *_taps(across, logits.device), PIXELS=64, CLASSES=32,
    )  # fmt: skip
    return labels


def _taps(matrix: Tensor, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """The weights and columns of each row's entries that are not zero, and how many each row has room for."""
    count = int((matrix.numpy() != 0).sum(1).max())
    weights, columns = matrix.float().topk(count, dim=1)
    return upload(weights, device), upload(columns, device), count


@triton.jit
def _argmax(
    logits, labels, pixels, width, w, classes,
    row_weights, rows, row_taps, column_weights, columns, column_taps,
    PIXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    live = pixel < pixels
    y, x = tl.where(live, pixel // width, 0), pixel % width
    best = tl.full((PIXELS,), float("-inf"), tl.float32)
    label = tl.zeros((PIXELS,), tl.int32)
    for start in range(0, classes, CLASSES):
        channel = (start + tl.arange(0, CLASSES))[None, :]
        z = tl.zeros((PIXELS, CLASSES), tl.float32)
        for i in range(row_taps):
            for j in range(column_taps):
                down, across = y * row_taps + i, x * column_taps + j
                source = tl.load(rows + down) * w + tl.load(columns + across)
                weight = tl.load(row_weights + down) * tl.load(column_weights + across)
                values = tl.load(logits + source[:, None] * classes + channel, channel < classes, other=0.0)
                z += weight[:, None] * values.to(tl.float32)
        highest, index = tl.max(tl.where(channel < classes, z, float("-inf")), 1, return_indices=True)
        label = tl.where(highest > best, start + index, label)
        best = tl.maximum(best, highest)
    tl.store(labels + pixel, label, live)
