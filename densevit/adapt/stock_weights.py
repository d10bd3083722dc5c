"""The whole trained model that is published for a shipped config, or for one of mmdet or mmseg."""

from pathlib import Path

from mmengine import Config

from densevit.configure.loading import load_config
from densevit.configure.weights import published_weights
from densevit.tasks import task_of


def stock_weights(config: Config) -> str | None:
    """Its address, if the model is a dense one, unchanged, and no other start is named."""
    path = Path(config.filename or "")
    has_start = config.get("load_from") or (config.get("distil") or {}).get("when") == "always"
    if has_start or not (task_of(config).dense and path.is_file() and (found := published_weights(path))):
        return None
    return found.source if load_config(path).model == config.model else None
