"""Swin's attention inside shifted windows (arXiv 2103.14030)."""

from torch import Tensor

from densevit.ops import backend
from densevit.ops import gathered_windows as gathered
from densevit.ops.cpu import window_attention as banded
from densevit.ops.window_layout import window_layout


def window_attention(qkv: Tensor, padding: Tensor, bias: Tensor, window: int, shift: int) -> Tensor:
    """Pads the map to whole windows, rolls it by -`shift`, attends in each window, and undoes both.

    Args:
        qkv: B x H x W x 3C; queries, keys and values, each split into heads.
        padding: 3C, the token that fills the bottom and right. It is attended to like any other.
        bias: heads x window² x window², added to the logits of each query and key.

    Returns:
        B x H x W x C.
    """
    padding = padding.to(qkv.dtype)
    # In float32, a larger window's tiles exceed the shared memory of many cards.
    fits = window <= 8 or qkv.element_size() == 2
    if fits and backend.uses_kernel(window_attention, qkv, padding, bias, window, shift):
        from densevit.ops.triton.window_attention import window_attention as kernel

        return kernel(qkv, padding, bias, window, shift)
    layout = window_layout(qkv.shape[1], qkv.shape[2], window, shift, qkv.device)
    if backend.is_plain():
        attend = gathered.definition
    elif backend.is_eager_cpu(qkv):
        attend = banded.attend
    else:
        attend = gathered.fused
    return attend(qkv.flatten(1, 2), padding, bias, layout).unflatten(1, qkv.shape[1:3])
