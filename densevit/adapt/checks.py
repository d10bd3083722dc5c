"""Checks a config against its data, before any training step."""

import inspect
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mmengine import Config
from mmengine.registry import DATASETS

from densevit.adapt.copies import find_trained, may_leave_out
from densevit.adapt.host_masks import check_host_masks
from densevit.configure.overrides import split_datasets
from densevit.configure.parts import class_counts, require_parts
from densevit.data.cache import reading_once
from densevit.data.checked import INIT, CheckedDataset
from densevit.data.coco_file import labels_of, read_coco
from densevit.data.findings import Findings, describe
from densevit.data.sources.division import TRAINED_ON, describe_copies
from densevit.errors import UserError
from densevit.models.build import scope_of
from densevit.tasks import task_of
from densevit.tasks.base import Split

_MANY = 10  # images; fewer may all be of a rare class by chance


def check_config(config: Config, splits: Sequence[str] = ("train", "val")) -> list[str]:
    """Raises `UserError` for faults, and returns the notes that the run's log should carry."""
    findings = survey_config(config, splits)[1]
    findings.raise_faults()
    return describe(findings.notes)


@reading_once()
def survey_config(config: Config, names: Sequence[str]) -> tuple[list[Split], Findings]:
    """The splits that use our data sets, and all that is wrong with them or between them and the model."""
    require_parts(config, "model")
    splits, findings = list[Split](), Findings()
    for name in names:
        for options in split_datasets(config, name):
            dataset = _build_lazily(config, {key: options[key] for key in options if key != "trained_on"})
            if may_leave_out(config, name, dataset):
                dataset = _without_trained(config, options, dataset, splits)
            if isinstance(dataset, CheckedDataset):
                splits.append(Split(name, dataset, dataset.surveyed))
                findings.include(splits[-1].survey.findings)
            else:
                _check_host_dataset(dataset, findings)
                check_host_masks(config, dataset, findings)
    for split in splits:
        _check_heads(config, split, findings)
    for split in splits[1:]:
        _compare(splits[0], split, findings)
    task_of(config).check(config, splits, findings)
    return splits, findings


def _build_lazily(config: Config, options: dict[str, Any]) -> Any:
    """A data set with its pipeline, which has not yet read its files. None if it cannot be built so."""
    try:
        with scope_of(config):
            return DATASETS.build(dict(options, lazy_init=True)) if _can_wait(options["type"]) else None
    except (TypeError, KeyError, ValueError, AssertionError) as error:
        raise UserError(f"Could not build the data set {options.get('type')}: {error}") from error


def _without_trained(config: Config, options: dict[str, Any], dataset: Any, splits: list[Split]) -> Any:
    """Writes `trained_on` into the config's data set, where the Runner finds it, and gives what is left."""
    training = [split.dataset for split in splits if split.name == "train"]
    copies = {}
    with suppress(UserError):  # a test needs no training data
        parts = () if training else split_datasets(config, "train")
        training += [d for part in parts if isinstance(d := _build_lazily(config, part), CheckedDataset)]
        copies = find_trained(dataset, training)
    for twin in [each for each in split_datasets(config, "val", "test") if each == options]:
        twin.pop("trained_on", None)
        twin.update(dict(trained_on=sorted(copies)) if copies else {})
    if copies:
        dataset = _build_lazily(config, options)
        dataset.surveyed.findings.note(TRAINED_ON, *describe_copies(copies).values())
        dataset.surveyed.files.update(copies)
    return dataset


def _can_wait(kind: Any) -> bool:
    """Whether a type of data set takes `lazy_init`. An unknown one is left for the registry to refuse."""
    with DATASETS.switch_scope_and_registry(None) as registry:
        found = registry.get(kind) if isinstance(kind, str) else kind
    arguments = inspect.signature(found).parameters.values() if found else ()
    return not found or any(each.name == "lazy_init" or each.kind is each.VAR_KEYWORD for each in arguments)


def _check_host_dataset(dataset: Any, findings: Findings) -> None:
    """A data set of mmdet or mmseg reads its files in its own way, so only these two things are known."""
    for path in (getattr(dataset, "ann_file", ""), *getattr(dataset, "data_prefix", {}).values()):
        if path and "://" not in str(path) and not os.path.exists(path):
            raise UserError(f"{path} does not exist. Give the data's folder with --data-root. {INIT}")
    if type(dataset).__name__ == "CocoDataset" and os.path.isfile(dataset.ann_file):
        classes = list(labels_of(dataset.metainfo["classes"]))
        in_file = [name for name in read_coco(dataset.ann_file).categories if name in classes]
        if not in_file or in_file != classes[: len(in_file)]:
            findings.fault(
                f"{dataset.ann_file} does not list the config's classes in the config's order, so mmdet's "
                f"CocoDataset would mix them up. Use densevit.CocoDataset, which goes by name. {INIT}"
            )


def _check_heads(config: Config, split: Split, findings: Findings) -> None:
    count = len(split.dataset.classes)
    for part, key, value in class_counts(config):
        if value != count:
            findings.fault(
                f"{part.get('type', 'The model')} has {key}={value}, but the data set's "
                f"metainfo has {count} classes. Make them agree. {INIT}"
            )
    absent = [name for label, name in enumerate(split.dataset.classes) if not split.survey.amounts[label]]
    if absent and split.name == "train" and not split.survey.findings.faults:
        findings.note("Classes do not occur in the training data.", *map(repr, absent))


def _compare(first: Split, other: Split, findings: Findings) -> None:
    if first.dataset.classes != other.dataset.classes:
        findings.fault(
            f"The {first.name} and {other.name} data sets differ in their classes or in their order, so "
            "scores would be for the wrong ones. Give both the same metainfo."
        )
    if first.name == "train" != other.name:
        learnt, scored = (set(+split.survey.amounts) for split in (first, other))
        if learnt and scored and learnt.isdisjoint(scored) and len(other.survey.samples) >= _MANY:
            findings.fault(
                f"No class of the {other.name} split occurs in training, so its scores would mean nothing. "
                "Name each class alike in all the label files.",
                *(repr(other.dataset.classes[label]) for label in sorted(scored)),
            )
        trained = {sample["img_path"] for sample in first.survey.samples}
        if both := [sample["img_path"] for sample in other.survey.samples if sample["img_path"] in trained]:
            findings.note(f"Images are in both train and {other.name}, which flatters the scores.", *both)
