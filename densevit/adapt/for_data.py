"""Adapts a config to a folder of data. `changes` collects what to tell the user."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.adapt.accounting import describe_split, describe_unused, unused_files
from densevit.adapt.augmenting import stop_mirroring, switch_augmentation
from densevit.adapt.checks import survey_config
from densevit.adapt.for_images import adapt_to_images
from densevit.adapt.framing import Windows
from densevit.adapt.pipelines import fit_pipelines
from densevit.adapt.rates import raise_new_rates, weigh_classes
from densevit.adapt.schedule import adapt_schedule
from densevit.adapt.stock_weights import stock_weights
from densevit.adapt.wishes import Wishes, recipe_of
from densevit.configure.overrides import SPLITS, dicts_in, split_datasets
from densevit.configure.parts import admit_inferencers, class_counts, import_densevit
from densevit.data.checked import SKIPPABLE
from densevit.data.discovery.meanings import sided_names
from densevit.data.discovery.proposal import Stated
from densevit.data.findings import listing
from densevit.errors import UserError
from densevit.tasks import task_of
from densevit.tasks.base import Split


def adapt_to_data(
    config: Config, folder: str | os.PathLike[str], stated: Stated, wishes: Wishes
) -> list[str]:
    """Points the config at the data in `folder`, and returns the changes made."""
    root = Path(os.path.abspath(Path(folder).expanduser()))
    if not root.is_dir():
        raise UserError(f"--data-root {root} is not a folder. Unpack an archive first.")
    if any(len(split_datasets(config, split)) != 1 for split in ("train", "val")):
        raise UserError("init needs a config with one training and one validation data set.")
    if not class_counts(config):
        raise UserError("init cannot size this config for other classes: it has no model with num_classes.")
    changes: list[str] = []
    task, trained = task_of(config), stock_weights(config)
    datasets = task.find_data(config, root, stated, changes)
    _install(config, datasets)
    import_densevit(config)

    splits, findings = survey_config(config, list(datasets))
    if needed := _needed_for_training(splits):
        for options in datasets.values():
            options["source"] = dict(options["source"], not_held_out=needed)
        _install(config, datasets)
        splits, findings = survey_config(config, list(datasets))
        changes.append(f"So that every class is learnt, these images are not held out: {listing(needed, 3)}")
    if any(SKIPPABLE in problem for problem in findings.faults):
        _install(config, {role: dict(options, skip_missing=True) for role, options in datasets.items()})
        changes.append("Samples that lack a readable file are left out (skip_missing=True).")
    changes += [describe_split(split.name, [split.survey]) for split in splits]
    changes += [describe_unused(unused)] if (unused := unused_files(splits)) else []
    classes = splits[0].dataset.classes
    _size_heads(config, len(classes))
    counted = f"{len(classes)} class{'es' * (len(classes) != 1)}"
    changes.append(f"Every head is sized for {counted}: {listing([*map(repr, classes)], 12)}")
    adapt_to_images(config, splits, changes)
    images, windows = len(splits[0].survey.samples), Windows()
    is_fitted = images < recipe_of(config).enough
    if is_fitted and trained:
        config.load_from, config.load_from_optional = trained, True
    if config.get("load_from"):
        changes.append(f"Training starts from {config.load_from}.")
    task.adapt_to_labels(config, splits, changes)
    if images and (is_fitted or wishes.size):
        windows = fit_pipelines(config, splits[0], wishes, changes)
    switch_augmentation(config, wishes.augment, changes)
    if sided := sided_names(classes):
        stop_mirroring(config)
        changes.append(f"Images are not mirrored, since that would change the class {sided[0]!r}.")
    if is_fitted and task.dense:
        raise_new_rates(config, changes)
        weigh_classes(config, splits[0], changes)
    adapt_schedule(config, images, windows, wishes, changes)
    admit_inferencers(config)
    return changes


def _needed_for_training(splits: list[Split]) -> list[str]:
    """A held-out image of each class that training would otherwise never see."""
    train, val = splits[:2]
    if not (val.dataset.source and val.dataset.source.holdout):
        return []
    images = {image for label, image in val.survey.examples.items() if not train.survey.images[label]}
    return sorted(Path(os.path.relpath(image, val.dataset.root)).as_posix() for image in images)


def _size_heads(config: Config, count: int) -> None:
    for head, key, before in class_counts(config):
        head[key] = count
        for part in dicts_in(head):
            weights = part.get("class_weight")
            if isinstance(weights, list | tuple) and before != count:
                # They were for other classes. A weight past the last class is for "no object".
                part["class_weight"] = [1.0] * count + list(weights[before:])


def _install(config: Config, datasets: dict[str, dict[str, Any]]) -> None:
    """Replaces each loader's data set, keeping its pipeline."""
    config.test_dataloader = deepcopy(config.val_dataloader)
    config.setdefault("test_cfg", dict(type="TestLoop"))
    for split in SPLITS:
        [dataset] = split_datasets(config, split)
        pipeline = dataset["pipeline"]
        dataset.clear()
        dataset.update(deepcopy(datasets.get(split, datasets["val"])))
        dataset.update({} if split == "train" else dict(test_mode=True))
        dataset["pipeline"] = pipeline
        config["train_pipeline" if split == "train" else "test_pipeline"] = deepcopy(pipeline)
    for name in ("data_root", "metainfo", "source", "dataset_type"):
        config.pop(name, None)
        if name in datasets["train"]:
            config[name] = datasets["train"][name]
