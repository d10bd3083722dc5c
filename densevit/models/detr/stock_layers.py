"""Runs the transformer layers that mmdet has built on our operations. Their parameters and keys stay."""

from typing import Any

import torch
from mmcv import cnn, ops
from mmcv.cnn.bricks import transformer as bricks
from mmdet.models.layers import DetrTransformerDecoderLayer, DetrTransformerEncoderLayer
from torch import Tensor, nn

from densevit.layers.linear import Linear
from densevit.models.detr.deformable import DeformableAttention
from densevit.ops.attention import attention
from densevit.ops.linear import linear


class MultiScaleDeformableAttention(ops.MultiScaleDeformableAttention):
    """Keeps positions in float32, and does not wait for the device if `spatial_shapes` is a list."""

    def forward(
        self,
        query: Tensor,
        value: Tensor,
        query_pos: Tensor,
        key_padding_mask: Tensor | None,
        reference_points: Tensor,
        spatial_shapes: Any,
        **unused: Any,
    ) -> Tensor:
        shapes = spatial_shapes.tolist() if isinstance(spatial_shapes, Tensor) else spatial_shapes
        inputs = (query + query_pos, reference_points, value, shapes, key_padding_mask)
        return query + self.dropout(DeformableAttention.forward(self, *inputs))


class MultiheadAttention(bricks.MultiheadAttention):
    """mmcv's stores the attention weights of every head, and averages them for nobody."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_pos: Tensor,
        key_pos: Tensor,
        attn_mask: Tensor | None,
        **unused: Any,
    ) -> Tensor:
        """`attn_mask` is (queries, keys) or (batch, 1, queries, keys), and true on pairs to leave out."""
        inputs = (query + query_pos, key + key_pos, value)
        layers = zip(inputs, self.attn.in_proj_weight.chunk(3), self.attn.in_proj_bias.chunk(3), strict=True)
        q, k, v = (linear(*layer).unflatten(2, (self.num_heads, -1)).transpose(1, 2) for layer in layers)
        bias = None if attn_mask is None else q.new_zeros(()).where(~attn_mask, -torch.inf)
        mixed = attention(q, k, v, bias, dropout=self.attn.dropout if self.training else 0.0)
        return query + self.dropout_layer(
            self.proj_drop(self.attn.out_proj(mixed.transpose(1, 2).flatten(2)))
        )


class FFN(bricks.FFN):
    """mmcv's inspects its own signature in every call, which the compiler cannot follow."""

    def forward(self, x: Tensor) -> Tensor:
        branch = self.gamma2(self.layers(x))
        return x + self.dropout_layer(branch) if self.add_identity else self.dropout_layer(branch)


class ExactLinear(nn.Linear):
    """Ignores autocast. In bfloat16, a coordinate on a 1333-pixel image would move in steps of 5 pixels."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


_OURS: dict[type, type] = {
    ops.MultiScaleDeformableAttention: MultiScaleDeformableAttention,
    bricks.MultiheadAttention: MultiheadAttention,
    bricks.FFN: FFN,
    cnn.Linear: Linear,
    nn.Linear: Linear,
}


def use_our_layers(module: nn.Module, compiled: bool = True) -> None:
    """Gives each layer inside `module` our class for it, and marks the transformer's for the compiler."""
    for part in module.modules():
        part.__class__ = _OURS.get(type(part), type(part))
        if isinstance(part, nn.ReLU):
            part.inplace = False  # on a view of our product, autograd would copy the gradient twice
        if compiled and isinstance(part, DetrTransformerEncoderLayer | DetrTransformerDecoderLayer):
            part.compiled_methods = ("forward",)
