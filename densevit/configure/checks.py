"""Checks a config against its data, before any training step."""

from collections.abc import Sequence
from pathlib import Path

from mmengine import Config

from densevit.errors import UserError


def check_config(config: Config, splits: Sequence[str] = ("train", "val")) -> list[str]:
    """Raises `UserError` for faults, and returns the notes that the run's log should carry."""
    for split in splits:
        root = (config.get(f"{split}_dataloader") or {}).get("dataset", {}).get("data_root")
        if root and not Path(root).is_dir():
            raise UserError(f"No data at {root}. Give its folder with --data-root.")
    return []
