"""Keeps images that are trained on out of the scores of data sets that have no source to do so."""

import os
from collections.abc import Iterable
from typing import Any

from mmengine import Config

from densevit.configure.overrides import dicts_in
from densevit.data.checked import CheckedDataset
from densevit.data.sources.likeness import as_thumbnails, find_copies


def may_leave_out(config: Config, name: str, dataset: Any) -> bool:
    """Published splits stand. A metric with its own `ann_file` would count the images as missed."""
    metrics = dicts_in(config.get(f"{name}_evaluator"))
    return (
        name != "train"
        and isinstance(dataset, CheckedDataset)
        and not (dataset.source or dataset.is_benchmark)
        and not any(part.get("ann_file") or part.get("format_only") for part in metrics)
        and not any(part.get("indices") for part in dicts_in(config.get("train_dataloader")))
    )


def find_trained(scored: CheckedDataset, training: Iterable[CheckedDataset]) -> dict[str, str]:
    """The images that are copies of training images, and of which. If all are, the config means that."""
    own, trained = _thumbnails([scored]), _thumbnails(training)
    others = {path: small for path, small in own.items() if path not in trained}
    found = {path: path for path in own if path in trained} | find_copies(
        scored.root,
        [*others],
        as_thumbnails([*others.values()]),
        [*trained],
        as_thumbnails([*trained.values()]),
    )
    return found if len(found) < len(own) else {}


def _thumbnails(datasets: Iterable[CheckedDataset]) -> dict[str, bytes]:
    return {
        os.path.abspath(path): dataset.thumbnails[path]
        for dataset in datasets
        for path in (sample["img_path"] for sample in dataset.surveyed.samples)
        if path in dataset.thumbnails
    }
