"""Which split a config tests on."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.configure.overrides import SPLITS, datasets_in, dicts_in, split_datasets
from densevit.configure.parts import as_list, require_parts
from densevit.errors import UserError, unknown_name

_PLACE = ("data_root", "ann_file", "data_prefix", "source", "split", "holdout")


def tested_split(config: Config) -> str:
    """Its test loader often reads the validation data again, and is then named for that."""
    places = {split: _place(config, split) for split in SPLITS}
    if any(dataset["split"] == "test" for dataset in places["test"]):  # CIFAR has no other to validate on
        return "test"
    return next(split for split in SPLITS if places[split] == places["test"])


def choose_split(config: Config, split: str) -> None:
    """Makes the test loader and evaluator those of `split`. Training images are not augmented."""
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
    present = [name for name in SPLITS if config.get(f"{name}_dataloader")]
    if "test" in present and tested_split(config) != "test":
        present.remove("test")
    if split not in present:
        others = " or ".join(f"--split {name}" for name in present)
        raise UserError(f"The config has no {split} split. Give {others or 'a config that has data'}.")
    if split == "test":
        return
    like = "val" if "val" in present else "test"
    require_parts(config, f"{like}_dataloader", f"{like}_evaluator")
    loader, evaluator = deepcopy(config[f"{like}_dataloader"]), deepcopy(config[f"{like}_evaluator"])
    if split == "train":
        changes = dict(pipeline=datasets_in(loader)[0]["pipeline"], test_mode=True)
        sets = [dict(deepcopy(each), **changes) for each in datasets_in(config.train_dataloader)]
        loader["dataset"] = dict(type="ConcatDataset", datasets=sets) if sets[1:] else sets[0]
        for metric in (part for part in dicts_in(evaluator) if part.get("ann_file")):
            if sets[1:] or not sets[0].get("ann_file"):
                raise UserError(
                    "The evaluator reads one annotation file, and the training data has not just one. "
                    "Write a config with `densevit init`, whose evaluator needs none."
                )
            metric["ann_file"] = os.path.join(sets[0].get("data_root") or "", sets[0]["ann_file"])
    config.test_dataloader, config.test_evaluator = loader, evaluator


def drop_unread_masks(config: Config) -> None:
    """Where the metrics only write predictions, a folder of images needs no masks."""
    if all(metric.get("format_only") for metric in as_list(config.test_evaluator)):
        for dataset in datasets_in(config.test_dataloader):
            folders = dataset.get("data_prefix") or {}
            if dataset.get("type") == "densevit.SegDataset" and "seg_map_path" in folders:
                root, masks = dataset.get("data_root") or "", folders["seg_map_path"]
                is_inside = masks and Path(root, masks).is_relative_to(
                    Path(root, folders.get("img_path", ""))
                )
                if not (is_inside and Path(root, masks).exists()):  # such masks would be taken for images
                    del folders["seg_map_path"]


def _place(config: Config, split: str) -> list[dict[str, Any]]:
    return [{key: each.get(key) for key in _PLACE} for each in split_datasets(config, split)]
