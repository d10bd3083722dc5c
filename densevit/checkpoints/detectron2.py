"""The MPViT authors' Mask R-CNN and RetinaNet, from detectron2's layout to mmdet's.

Both libraries order classes and box coordinates alike, with the background last.
"""

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import Rule, rename

# Such files do not state it. This is from the authors' configs, which read RGB.
NORMALISATION = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])

_BACKBONE = "backbone.bottom_up.backbone."
_RULES: list[Rule] = [
    (r"^pixel_(mean|std)$|\.cell_anchors\.", None),
    (r"^backbone\.bottom_up\.backbone\.", "backbone."),
    (r"^proposal_generator\.rpn_head\.conv\.", "rpn_head.rpn_conv."),
    (r"^proposal_generator\.rpn_head\.objectness_logits\.", "rpn_head.rpn_cls."),
    (r"^proposal_generator\.rpn_head\.anchor_deltas\.", "rpn_head.rpn_reg."),
    (r"^roi_heads\.box_head\.fc(\d)\.", lambda found: f"roi_head.bbox_head.shared_fcs.{int(found[1]) - 1}."),
    (r"^roi_heads\.box_predictor\.cls_score\.", "roi_head.bbox_head.fc_cls."),
    (r"^roi_heads\.box_predictor\.bbox_pred\.", "roi_head.bbox_head.fc_reg."),
    (r"^roi_heads\.mask_head\.", "roi_head.mask_head."),
    (r"\.mask_fcn(\d)\.", lambda found: f".convs.{int(found[1]) - 1}.conv."),
    (r"\.mask_head\.deconv\.", ".mask_head.upsample."),
    (r"\.mask_head\.predictor\.", ".mask_head.conv_logits."),
    (r"^head\.cls_subnet\.(\d+)\.", lambda found: f"bbox_head.cls_convs.{int(found[1]) // 2}.conv."),
    (r"^head\.bbox_subnet\.(\d+)\.", lambda found: f"bbox_head.reg_convs.{int(found[1]) // 2}.conv."),
    (r"^head\.cls_score\.", "bbox_head.retina_cls."),
    (r"^head\.bbox_pred\.", "bbox_head.retina_reg."),
]
_SIZES = _RATIOS = 3  # of RetinaNet's anchors at each pixel


def is_detectron2(state: State) -> bool:
    """Only with MPViT: the layout says nothing of how other models take their pixels."""
    return any(key.startswith(f"{_BACKBONE}mhca_stages.") for key in state)


def convert_detectron2(state: State, ratios_first: bool = True) -> State:
    """detectron2 lists a pixel's anchors by size and then by ratio. mmdet's default is `ratios_first`."""
    if not is_detectron2(state):
        return state
    finest = 2 if "backbone.fpn_lateral2.weight" in state else 3  # levels are numbered by their strides
    pyramid: list[Rule] = [
        (r"^backbone\.fpn_lateral(\d)\.", lambda found: f"neck.lateral_convs.{int(found[1]) - finest}.conv."),
        (
            r"^backbone\.(?:fpn_output|top_block\.p)(\d)\.",
            lambda found: f"neck.fpn_convs.{int(found[1]) - finest}.conv.",
        ),
    ]
    state = rename(state, _RULES + pyramid)
    for key, value in state.items():
        if ratios_first and key.startswith("bbox_head.retina_") and len(value) % (_SIZES * _RATIOS) == 0:
            state[key] = value.unflatten(0, (_SIZES, _RATIOS, -1)).transpose(0, 1).flatten(0, 2)
    return state
