"""Adapts a classification config to folders of classes, or to CIFAR."""

import os
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.data.cifar import find_cifar
from densevit.data.class_folder import ClassFolder, parse_line
from densevit.data.text import read_lines
from densevit.registry import MODELS
from densevit.tasks.base import FoundData

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}


def use_class_folders(config: Config, root: Path, changes: list[str]) -> FoundData:
    if find_cifar(root):
        cifar = dict(type="densevit.CIFAR", data_root=str(root))
        return dict(train=dict(cifar, split="train"), val=dict(cifar, split="test")), []
    present = {path.stem.lower(): path.stem for path in root.glob("meta/*.txt")}
    present |= {path.name.lower(): path.name for path in root.iterdir() if path.is_dir()}
    found = {
        role: [present[name] for name in names if name in present] for role, names in _SPLIT_NAMES.items()
    }
    # With one split or none, training takes what there is, and a part of it is held out.
    splits = {role: names[0] for role, names in found.items() if names and found["train"]}
    splits.setdefault("train", (*found["val"], ".")[0])

    training = ClassFolder(str(root), splits["train"], lazy_init=True)
    classes = list(training.classes)
    if not training.known and training.list_file.is_file():
        labels = [entry[1] for entry in map(parse_line, read_lines(training.list_file)) if entry]
        # A label far past the number of lines is a slip, which the survey then reports.
        classes = [str(label) for label in range(min(max(labels, default=0) + 1, len(labels) + 1000))]
        changes.append("The classes are numbered. To name them, write meta/classes.txt, one a line.")
    common: dict[str, Any] = dict(data_root=str(root), metainfo=dict(classes=classes))
    survey = ClassFolder(split=splits["train"], skip_missing=True, lazy_init=True, **common).survey()
    survey.findings.raise_faults()
    if classes != ClassFolder.benchmark()["classes"]:
        _fine_tune(config, changes)
    datasets = {
        role: dict(type="densevit.ClassFolder", split=name, **common) for role, name in splits.items()
    }
    return datasets, [os.path.relpath(sample["img_path"], training.folder) for sample in survey.samples]


def _fine_tune(config: Config, changes: list[str]) -> None:
    """ImageNet's recipes start from scratch, which a user's few images cannot afford."""
    backbone = config.model.get("backbone")
    if not backbone or backbone.get("init_cfg") or config.get("load_from"):
        return
    arch = backbone.get("arch")
    weights = getattr(MODELS.get(backbone["type"]), "imagenet", {}).get(
        arch if isinstance(arch, str) else None
    )
    if weights:
        backbone["init_cfg"] = dict(type="Pretrained", checkpoint="imagenet")
        config.model.setdefault("data_preprocessor", {}).update(
            mean=list(weights.mean), std=list(weights.std)
        )
        changes.append(f"The backbone starts from {weights.source}. `--pretrained none` trains from scratch.")
