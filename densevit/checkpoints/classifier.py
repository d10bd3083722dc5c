"""Whole classifiers of other libraries, which keep the head beside the backbone's tensors."""

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import rename

_FIRST = r"head|head\.fc|head\.layers\.head|fc|classifier|cls_classifier|cls_head\.cls"
_SECOND = r"head_dist|head\.layers\.head_dist|distillation_classifier"


def convert_classifier(state: State) -> State:
    """Puts the heads under `heads.` and the rest under `backbone.`, whose own converter then reads it."""
    state = rename(
        state,
        [(rf"^({_FIRST})\.(weight|bias)$", r"heads.0.\2"), (rf"^({_SECOND})\.(weight|bias)$", r"heads.1.\2")],
    )
    if any(key.startswith("backbone.") for key in state):
        return state
    return rename(state, [(r"^(?!heads\.)((vit|deit|swin)\.)?", "backbone.")])
