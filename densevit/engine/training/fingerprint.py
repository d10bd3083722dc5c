"""Tells one data set from another, wherever its folder is."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.checkpoints.format import plain
from densevit.configure.overrides import datasets_in


def fingerprints(config: Config, train: Any, val: Any) -> dict[str, str]:
    """Of the training set, and of what decides a validation score. `val` may be None."""
    found = {"train": _digest(train, 500)}
    if val is not None:
        pipelines = [dataset.get("pipeline") for dataset in datasets_in(config.val_dataloader)]
        found["val"] = _digest(val, 5000, [pipelines, config.model.get("test_cfg")])
    return found


def _digest(dataset: Any, most: int, settings: Any = None) -> str:
    """Of the number of samples, of `most` evenly spaced ones, and of `settings`."""
    count = len(dataset)
    digest = hashlib.sha256(json.dumps([count, plain(settings)], sort_keys=True).encode())
    if hasattr(dataset, "get_data_info"):
        for index in range(0, count, count // (most + 1) + 1):
            digest.update(_identity(dataset.get_data_info(index)))
    return digest.hexdigest()


def _identity(sample: dict[str, Any]) -> bytes:
    """An image goes by its name and size in bytes, and its labels by their content."""
    image, mask = str(sample.get("img_path")), b""
    objects = [(each.get("bbox"), each.get("bbox_label")) for each in sample.get("instances") or ()]
    facts = [os.path.basename(image), objects, *map(sample.get, ["gt_label", "label_table", "label_map"])]
    with suppress(OSError):  # a host's data set may read from other storage
        facts.append(os.path.getsize(image))
        if path := sample.get("seg_map_path"):
            mask = Path(path).read_bytes()
    return json.dumps(plain(facts)).encode() + mask
