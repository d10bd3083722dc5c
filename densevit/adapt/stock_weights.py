"""The whole trained model that mmdet or mmseg publishes for one of its configs."""

from pathlib import Path

from mmengine import Config, fileio

from densevit.configure.loading import load_config


def stock_weights(config: Config) -> str | None:
    """Its address, if the config is an installed host's, with the model unchanged and no weights named."""
    path = Path(config.filename or "")
    if ".mim" not in path.parts or config.get("load_from") or load_config(path).model != config.model:
        return None
    for metafile in path.parent.glob("metafile.y*ml"):
        for entry in fileio.load(metafile).get("Models") or ():
            if Path(entry.get("Config", "")).name == path.name and isinstance(entry.get("Weights"), str):
                return entry["Weights"]
    return None
