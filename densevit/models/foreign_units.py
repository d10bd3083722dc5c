"""The units of timm's ResNet, ViT and Swin, and of mmdet's and mmseg's ResNet and Swin.

Blocks are known by their classes: look-alikes, such as Swin V2's, have their norms in other places.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from densevit.layers.units import Unit, View, conv_unit, entry_unit, patch_tokens

_CONV_BLOCKS = ("resnet.BasicBlock", "resnet.Bottleneck", "resnext.Bottleneck")
_SWIN_BLOCKS = ("swin_transformer.SwinTransformerBlock", "swin.SwinBlock")
_VIT_BLOCKS = ("vision_transformer.Block",)


def foreign_units(backbone: Any) -> Iterator[Unit]:
    """Nothing for a model of another kind."""
    if hasattr(backbone, "maxpool") and (blocks := _blocks(backbone, _CONV_BLOCKS)):
        yield entry_unit(0, blocks[0])
        for block in blocks:
            norms = (getattr(block, name, None) for name in ("bn3", "norm3", "bn2", "norm2"))
            yield conv_unit(block, next(norm for norm in norms if norm is not None))
        return
    embedding = getattr(backbone, "patch_embed", nn.Identity())
    convs = [conv for conv in embedding.modules() if isinstance(conv, nn.Conv2d)]
    if len(convs) != 1:
        return
    stride = convs[0].stride[0]
    if _blocks(backbone, _SWIN_BLOCKS):
        for index, stage in enumerate(getattr(backbone, "layers", None) or backbone.stages):
            view = patch_tokens(stride * 2**index)
            yield entry_unit(index, stage.blocks[0], view)
            yield from _transformer_units(stage.blocks, view, "window")
    elif blocks := _blocks(backbone, _VIT_BLOCKS):
        table, (height, width) = getattr(backbone, "pos_embed", None), backbone.patch_embed.grid_size
        if table is not None:
            table = table[0, -height * width :].unflatten(0, (height, width))
        yield entry_unit(0, blocks[0], patch_tokens(stride), table)
        yield from _transformer_units(blocks, patch_tokens(stride), "grid")


def _transformer_units(blocks: Any, view: View, span: Any) -> Iterator[Unit]:
    for block in blocks:
        yield Unit("attention", block.norm2, view, at_input=True, branch=block.attn, span=span)
        yield Unit("mlp", block, view, branch=block.mlp if hasattr(block, "mlp") else block.ffn.layers)


def _blocks(backbone: nn.Module, classes: tuple[str, ...]) -> list[Any]:
    def name(module: nn.Module) -> str:
        return f"{type(module).__module__.rpartition('.')[2]}.{type(module).__name__}"

    return [module for module in backbone.modules() if name(module) in classes]
