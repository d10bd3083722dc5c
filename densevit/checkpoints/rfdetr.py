"""RF-DETR's weights from the layouts of the `rfdetr` package and of transformers."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from densevit.checkpoints.detr import COCO_ROWS
from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import Rule, rename, split_in_proj
from densevit.errors import UserError

# To the package's names, which transformers also writes to its files. Its models in memory have these.
_TRANSFORMERS: list[Rule] = [
    (r"^(model\.)+", ""),
    (r"^backbone\.backbone\.", "backbone.0.encoder.encoder."),
    (r"^backbone\.projector\.projector_layer\.", "backbone.0.projector.stages.0.0."),
    (r"^backbone\.projector\.layer_norm\.", "backbone.0.projector.stages.0.1."),
    (r"\.bottlenecks\.", ".m."),
    (r"\.conv([12])\.", r".cv\1."),
    (r"^(decoder\.|enc_out)", r"transformer.\1"),
    (r"^transformer\.decoder\.layernorm\.", "transformer.decoder.norm."),
    (r"^reference_point_embed\.", "refpoint_embed."),
    (r"^(blocks\.|spatial_features_proj\.|query_features_)", r"segmentation_head.\1"),
    (r"^segmentation_bias$", "segmentation_head.bias"),
]
_LAYER, _BLOCK = r"^(decoder\.layers\.\d+)\.", r"^(mask_head\.blocks\.\d+)\."
_PACKAGE: list[Rule] = [
    (r"^_kp_active_mask$|\.mask_token$", None),
    (r"^backbone\.0\.encoder\.encoder\.", "backbone."),
    # Under our name, a kernel for another patch is refused. Under DINOv2's it would be resampled.
    (r"^backbone\.embeddings\.patch_embeddings\.projection\.", "backbone.patch_embed."),
    (r"^backbone\.0\.projector\.stages\.0\.", "decoder.projector."),
    (r"\.projector\.1\.", ".projector.norm."),
    (r"\.projector\.0\.cv1\.", ".projector.enter."),
    (r"\.projector\.0\.cv2\.", ".projector.leave."),
    (r"\.projector\.0\.m\.(\d+)\.cv([12])\.", lambda m: f".projector.bottlenecks.{m[1]}.{int(m[2]) - 1}."),
    (r"^(decoder\.projector\..*)\.bn\.", r"\1.norm."),
    (r"^transformer\.enc_output\.(\d+)\.", r"group.\1.linear."),
    (r"^transformer\.enc_output_norm\.(\d+)\.", r"group.\1.norm."),
    (r"^transformer\.enc_out_class_embed\.(\d+)\.", r"group.\1.heads.classes."),
    (r"^transformer\.enc_out_bbox_embed\.(\d+)\.layers\.", r"group.\1.heads.boxes."),
    (r"^transformer\.decoder\.", "decoder."),
    (r"^decoder\.ref_point_head\.layers\.(\d)\.", lambda m: f"decoder.positions.{2 * int(m[1])}."),
    (r"^query_feat\.weight$", "decoder.queries"),
    (r"^refpoint_embed\.weight$", "decoder.shifts"),
    (r"^class_embed\.", "decoder.heads.classes."),
    (r"^bbox_embed\.layers\.", "decoder.heads.boxes."),
    (_LAYER + r"self_attn\.(?:out|o)_proj\.", r"\1.attention.out."),
    (_LAYER + r"self_attn\.([qkv])_proj\.", r"\1.attention.\2."),
    (_LAYER + r"self_attn\.", r"\1.attention."),
    (_LAYER + r"cross_attn\.", r"\1.cross."),
    (_LAYER + r"(?:linear|mlp\.fc)([12])\.", r"\1.ffn.fc\2."),
    (_LAYER + r"(?:norm1|self_attn_layer_norm)\.", r"\1.attention_norm."),
    (_LAYER + r"(?:norm2|cross_attn_layer_norm)\.", r"\1.cross_norm."),
    (_LAYER + r"(?:norm3|layer_norm)\.", r"\1.ffn_norm."),
    (r"^segmentation_head\.", "mask_head."),
    (_BLOCK + r"(?:dwconv|depthwise_conv)\.", r"\1.depthwise."),
    (_BLOCK + r"layernorm\.", r"\1.norm."),
    (_BLOCK + r"(?:pwconv1|pointwise_conv)\.", r"\1.linear."),
    (r"\.spatial_features_proj\.", ".pixels."),
    (r"\.query_features_proj\.", ".embed."),
    (r"\.query_features_block\.norm(?:_in)?\.", ".mlp.norm."),
    (r"\.query_features_block\.(?:layers\.0|mlp\.fc1)\.", ".mlp.branch.fc1."),
    (r"\.query_features_block\.(?:layers\.2|mlp\.fc2)\.", ".mlp.branch.fc2."),
]

# Our arguments, each with its key in transformers' config.json and the default there.
_MODEL_KEYS = dict(
    decoder_layers=("decoder_layers", 3),
    num_queries=("num_queries", 300),
    groups=("group_detr", 13),
    width=("d_model", 256),
    hidden=("decoder_ffn_dim", 2048),
    heads=("decoder_self_attention_heads", 8),
    cross_heads=("decoder_cross_attention_heads", 16),
    points=("decoder_n_points", 4),
    projector_eps=("layer_norm_eps", 1e-5),
)
_BACKBONE_KEYS = dict(patch=("patch_size", 14), windows=("num_windows", 4), image_size=("image_size", 224))
_ARCH_KEYS = dict(
    width=("hidden_size", 768),
    depth=("num_hidden_layers", 12),
    heads=("num_attention_heads", 12),
    mlp_ratio=("mlp_ratio", 4),
)
# What changes results but no shape, and has this value in every published model.
_FIXED = dict(
    activation_function="silu",
    decoder_activation_function="relu",
    segmentation_head_activation_function="gelu",
    mask_downsample_ratio=4,
)
_FIXED_IN_BACKBONE = dict(hidden_act="gelu", layer_norm_eps=1e-6, apply_layernorm=True)


def stated_options(stated: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `RFDETR` and of its backbone, from transformers' config.json."""

    def read(part: Mapping[str, Any], keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
        return {ours: part.get(*theirs) for ours, theirs in keys.items()}

    inner = stated.get("backbone_config") or {}
    for part, fixed in ((stated, _FIXED), (inner, _FIXED_IN_BACKBONE)):
        for key, value in fixed.items():
            if part.get(key, value) != value:
                raise UserError(
                    f"These weights were trained with {key}={part[key]!r}, and densevit's RF-DETR has only "
                    f"{value!r}. Run them in transformers."
                )
    backbone = dict(arch=read(inner, _ARCH_KEYS), stage_ends=inner.get("out_indices"))
    return read(stated, _MODEL_KEYS), read(inner, _BACKBONE_KEYS) | backbone


def convert_rfdetr(state: State, num_classes: int) -> State:
    """Our layout from either. For 80 classes, a class layer indexed by COCO id loses its gaps."""
    if not any(key.endswith("query_feat.weight") for key in state):
        return state
    converted: State = {}
    by_group: dict[str, dict[int, torch.Tensor]] = {}
    for key, value in split_in_proj(rename(state, _TRANSFORMERS + _PACKAGE), "decoder.").items():
        if ".heads.classes." in key and (len(value), num_classes) == (91, 80):
            value = value[COCO_ROWS[:80]]
        if found := re.fullmatch(r"group\.(\d+)\.(.*)", key):
            by_group.setdefault(found[2], {})[int(found[1])] = value
        else:
            converted[key] = value
    for name, values in by_group.items():
        first, *rest = (values[group] for group in sorted(values))
        converted[f"decoder.proposals.0.{name}"] = first
        converted |= {f"decoder.proposals.1.{name}": torch.cat(rest)} if rest else {}
    groups = len(by_group.get("linear.weight", ()))
    for key in ("decoder.queries", "decoder.shifts"):
        if groups and key in converted and len(converted[key]) % groups == 0:
            converted[key] = converted[key].unflatten(0, (groups, -1))
    return converted


def first_groups(state: State, groups: int) -> State:
    """Drops the further groups of queries from weights in our layout. Prediction uses only the first."""
    queries = state.get("decoder.queries")
    if queries is None or queries.ndim != 3 or len(queries) <= groups:
        return state
    kept = {key: value for key, value in state.items() if not key.startswith("decoder.proposals.1.")}
    for key in state.keys() - kept.keys() if groups > 1 else ():
        kept[key] = state[key][: len(state[key]) // (len(queries) - 1) * (groups - 1)]
    return kept | {key: state[key][:groups] for key in ("decoder.queries", "decoder.shifts") if key in state}
