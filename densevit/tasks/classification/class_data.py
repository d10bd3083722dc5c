"""Adapts a classification config to folders of classes, or to CIFAR."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.data.cifar import find_cifar
from densevit.data.class_folder import ClassFolder, parse_line
from densevit.data.discovery.proposal import Stated
from densevit.data.discovery.roles import roles_of
from densevit.data.discovery.splits import find_lists, settle_splits
from densevit.data.images import is_clutter
from densevit.data.sources.source import ROLES, Source
from densevit.data.text import read_lines
from densevit.errors import UserError
from densevit.registry import MODELS
from densevit.tasks.base import FoundData, datasets_of


def use_class_folders(config: Config, root: Path, stated: Stated, changes: list[str]) -> FoundData:
    if stated.images or stated.labels or stated.format:
        raise UserError(
            "A classifier reads folders of classes, so it takes no --images, --labels or --format."
        )
    if find_cifar(root):
        cifar = dict(type="densevit.CIFAR", data_root=str(root), split="train")
        parts = {
            part: dict(cifar, holdout=dict(part=part, fraction=0.1, seed=0)) for part in ("train", "val")
        }
        changes.append("CIFAR has no validation split, so a tenth of the training images is held out.")
        return dict(parts, test=dict(cifar, split="test"))
    source, common = find_class_folders(root, changes)
    if common["metainfo"]["classes"] != ClassFolder.benchmark()["classes"]:
        _fine_tune(config, changes)
    else:
        source = replace(source, keep_copies="val" in source.splits)
    pairing = ClassFolder(source=source.options(), lazy_init=True, **common).pair()
    if not (root / "meta" / f"{source.splits['train'][0]}.txt").is_file():
        source = replace(source, lists=find_lists(str(root), source, pairing.samples, stated.splits))
    source = settle_splits(str(root), source, pairing, changes)
    return datasets_of(source, type="densevit.ClassFolder", **common)


def find_class_folders(root: Path, changes: list[str]) -> tuple[Source, dict[str, Any]]:
    """The splits as they are published, and the options that all their data sets share."""
    lists = {path.stem for path in root.glob("meta/*.txt")}
    folders = {path.name for path in root.iterdir() if path.is_dir() and not is_clutter(path.name)}
    # A folder without folders in it is a class, such as "train" among vehicles, or a split without labels.
    names = lists | {name for name in folders if any(path.is_dir() for path in (root / name).iterdir())}
    roles = roles_of(names)
    splits = {
        role: own for role in ROLES if (own := sorted(name for name in roles if roles[name][0] == role))
    }
    if "train" not in splits:  # training takes what there is
        splits["train"] = splits.pop(next(iter(splits))) if splits else ["."]
    splits["train"] = ["train"] if "train" in splits["train"] else splits["train"]

    training = ClassFolder(str(root), splits["train"][0], lazy_init=True)
    classes = list(training.classes)
    if not training.known and training.list_file.is_file():
        labels = [entry[1] for entry in map(parse_line, read_lines(training.list_file)) if entry]
        # A label far past the number of lines is a slip, which the survey then reports.
        classes = [str(label) for label in range(min(max(labels, default=0) + 1, len(labels) + 1000))]
        changes.append("The classes are numbered. To name them, write meta/classes.txt, one a line.")
    common: dict[str, Any] = dict(data_root=str(root), metainfo=dict(classes=classes))
    ClassFolder(
        split=splits["train"][0], skip_missing=True, lazy_init=True, **common
    ).survey().findings.raise_faults()
    return Source("folders", splits=splits), common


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
