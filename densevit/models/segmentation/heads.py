"""UperNet's heads (Xiao et al., arXiv 1807.10221), with mmseg's arguments, keys and results."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.dist import get_world_size
from mmseg.models import decode_heads
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.utils import SampleList
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from densevit.layers.recompute import recompute
from densevit.layers.sync_batch_norm import SyncBatchNorm
from densevit.models.segmentation.losses import pixel_losses
from densevit.models.segmentation.region_losses import mended_losses
from densevit.ops import backend
from densevit.ops.convolutions import conv3x3
from densevit.ops.onnx.pyramid import enlarged_sum
from densevit.ops.pooling import adaptive_average
from densevit.ops.pyramid import add_enlarged
from densevit.registry import MODELS


class CoarseLossHead(BaseDecodeHead):
    """A head whose cross-entropy never holds full-size logits."""

    compiled_methods = ("forward", "pixel_losses")

    def __init__(self, *args: Any, **options: Any) -> None:
        if "loss_decode" in options:
            options["loss_decode"] = mended_losses(options["loss_decode"])
        super().__init__(*args, **options)

    def cls_seg(self, features: Tensor) -> Tensor:
        if self.dropout is None or not self.dropout.training:
            return self.conv_seg(features)
        kept = self.dropout(features.new_ones(*features.shape[:2], 1, 1))
        return recompute(lambda features, kept: self.conv_seg(features * kept), features, kept, cheap=True)

    def loss_by_feat(self, seg_logits: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        return self.pixel_losses(seg_logits, self._stack_batch_gt(batch_data_samples).squeeze(1))

    def pixel_losses(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return pixel_losses(self, logits, labels)


@MODELS.register_module()
class FCNHead(CoarseLossHead, decode_heads.FCNHead):
    """mmseg's FCNHead with a loss on the coarse logits."""


@MODELS.register_module()
class UPerHead(CoarseLossHead, decode_heads.UPerHead):
    """mmseg's UPerHead. Its two fusions work on each level at the level's resolution."""

    def _forward_feature(self, inputs: Sequence[Tensor]) -> Tensor:
        if self.conv_cfg is not None:  # another kind of convolution need not be linear
            return super()._forward_feature(inputs)
        maps = [x.contiguous(memory_format=torch.channels_last) for x in self._transform_inputs(inputs)]
        top = maps.pop()
        pooled = [
            _finish(block, block.conv(adaptive_average(top, pool.output_size)))
            for pool, block in self.psp_modules
        ]
        merged = self._fuse(self.bottleneck, [top, *pooled])
        levels = [merged]
        for lateral, smooth in zip(self.lateral_convs[::-1], self.fpn_convs[::-1], strict=True):
            merged = add_enlarged(lateral(maps.pop()), merged, self.align_corners)
            levels.insert(0, _finish(smooth, conv3x3(merged, smooth.conv.weight, smooth.conv.bias)))
        del merged
        return self._fuse(self.fpn_bottleneck, levels)

    def _fuse(self, block: ConvModule, levels: list[Tensor]) -> Tensor:
        """`block` on all levels, resized to the first and concatenated. Empties the list to free them."""
        # Split with channels last, the parts' gradients join in the weight's own layout.
        parts = block.conv.weight.movedim(1, 3).split([level.shape[1] for level in levels], dim=3)
        first, *kernels = (part.movedim(3, 1) for part in parts)
        size, total = levels[0].shape[2:], conv3x3(levels.pop(0), first, block.conv.bias)
        if kernels and backend.is_exporting():  # a runtime adds one map within the convolution's kernel
            return _finish(block, total + enlarged_sum(levels, kernels, size, self.align_corners))
        for kernel in kernels:
            total = add_enlarged(total, levels.pop(0), self.align_corners, kernel)
        return _finish(block, total)


def _finish(block: ConvModule, x: Tensor) -> Tensor:
    """What follows the convolution in `block`."""
    if block.with_norm:
        norm = block.norm
        shared = isinstance(norm, SyncBatchNorm | nn.SyncBatchNorm) and get_world_size() > 1
        if isinstance(norm, _BatchNorm) and x.numel() == x.shape[1] and not shared:
            # A batch of one, pooled to one pixel, has no statistics of its own.
            x = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
        else:
            x = norm(x)
    if not block.with_activation:
        return x
    if not isinstance(block.activate, nn.ReLU):
        return block.activate(x)
    # The gradient of `threshold` reads its input, which compiled code has at hand for the norm's gradient.
    return F.threshold(x, 0, 0) if torch.compiler.is_compiling() else x.relu_()
