"""DETR's weights from the layouts of the original, transformers and mmdet."""

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import Rule, rename, split_in_proj

# The released class layers have a row for each COCO id up to 90, and these ids name no category.
UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_ROWS = [row for row in range(92) if row not in UNUSED_COCO_IDS]

_ORIGINAL: list[Rule] = [
    (r"^backbone\.0\.body\.", "backbone."),
    (r"^backbone\.1\.row_embed\.weight", "transformer.positions.rows"),
    (r"^backbone\.1\.col_embed\.weight", "transformer.positions.columns"),
    (r"^input_proj\.", "projection."),
    (r"^query_embed\.weight", "transformer.queries.weight"),
    (r"^transformer\.(encoder|decoder)\.norm\.", r"transformer.\1_norm."),
    (r"^class_embed\.", "heads.classes."),
    (r"^bbox_embed\.layers\.", "heads.boxes."),
]
_TRANSFORMERS: list[Rule] = [
    (r"^model\.backbone\.(conv_encoder\.)?model\.", "backbone."),
    (
        r"^model\.(backbone\.)?position_embedding\.(row|column)_embeddings\.weight",
        r"transformer.positions.\2s",
    ),
    (r"^model\.input_projection\.", "projection."),
    (r"^model\.query_position_embeddings\.weight", "transformer.queries.weight"),
    (r"^model\.decoder\.layernorm\.", "transformer.decoder_norm."),
    (r"^model\.(encoder|decoder)\.", r"transformer.\1."),
    (r"^class_labels_classifier\.", "heads.classes."),
    (r"^bbox_predictor\.layers\.", "heads.boxes."),
]
_MMDET: list[Rule] = [
    (r"^neck\.convs\.0\.conv\.", "projection."),
    (r"^query_embedding\.weight", "transformer.queries.weight"),
    (r"^decoder\.post_norm\.", "transformer.decoder_norm."),
    (r"^(encoder|decoder)\.", r"transformer.\1."),
    (r"^bbox_head\.fc_cls\.", "heads.classes."),
    (r"^bbox_head\.reg_ffn\.layers\.0\.0\.", "heads.boxes.0."),
    (r"^bbox_head\.reg_ffn\.layers\.1\.", "heads.boxes.1."),
    (r"^bbox_head\.fc_reg\.", "heads.boxes.2."),
]
_LAYOUTS = {
    "query_embed.weight": _ORIGINAL,
    "model.query_position_embeddings.weight": _TRANSFORMERS,
    "query_embedding.weight": _MMDET,
}

_ENCODER, _DECODER, _LAYER = (
    rf"^(transformer\.{name}\.\d+)\." for name in ("encoder", "decoder", "(?:encoder|decoder)")
)
_INSIDE_LAYERS: list[Rule] = [
    (r"^(transformer\.\w+)\.layers\.", r"\1."),
    (_LAYER + r"self_attn\.(?:attn\.)?", r"\1.attention."),
    (_LAYER + r"(?:multihead_attn|encoder_attn|cross_attn\.attn)\.", r"\1.cross."),
    (_LAYER + r"(\w+)\.(?:out|o)_proj\.", r"\1.\2.out."),
    (_LAYER + r"(\w+)\.([qkv])_proj\.", r"\1.\2.\3."),
    (_LAYER + r"(?:linear1|fc1|mlp\.fc1|ffn\.layers\.0\.0)\.", r"\1.ffn.fc1."),
    (_LAYER + r"(?:linear2|fc2|mlp\.fc2|ffn\.layers\.1)\.", r"\1.ffn.fc2."),
    (_LAYER + r"(?:norm1|norms\.0|self_attn_layer_norm)\.", r"\1.attention_norm."),
    (_DECODER + r"(?:norm2|norms\.1|encoder_attn_layer_norm)\.", r"\1.cross_norm."),
    (_DECODER + r"(?:norm3|norms\.2|final_layer_norm)\.", r"\1.ffn_norm."),
    (_ENCODER + r"(?:norm2|norms\.1|final_layer_norm)\.", r"\1.ffn_norm."),
]


def convert_detr(state: State, num_classes: int) -> State:
    """Our layout from any of the three. For 80 classes, a class layer indexed by COCO id loses its gaps."""
    rules = next((rules for marker, rules in _LAYOUTS.items() if marker in state), None)
    if rules is None:
        return state
    state = split_in_proj(rename(state, rules + _INSIDE_LAYERS), "transformer.")
    by_id = [key for key in state if key.startswith("heads.classes.") and len(state[key]) == 92]
    return state | {key: state[key][COCO_ROWS] for key in by_id if num_classes == 80 and rules is not _MMDET}
