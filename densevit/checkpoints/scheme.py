"""Teaches mmengine's loader `hf:`, so that a stock Runner and the hosts' tools read such weights too."""

from typing import Any

from mmengine.runner import CheckpointLoader


@CheckpointLoader.register_scheme("hf:(?!//)")
def load_from_hugging_face(name: str, map_location: Any = None) -> dict[str, Any]:
    """In mmengine's layout, on the CPU."""
    from densevit.checkpoints.reading import read_checkpoint, weights_in
    from densevit.checkpoints.statements import meta_of

    checkpoint = read_checkpoint(name)
    return dict(state_dict=weights_in(checkpoint), meta=dict(meta_of(checkpoint)))
