"""Checks a config against its data, before any training step."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmengine import Config
from mmengine.registry import DATASETS, DefaultScope

from densevit.configure.overrides import datasets_in, dicts_in
from densevit.configure.parts import class_heads, detection_caps, predicts_masks
from densevit.data.checked import INIT, CheckedDataset, Survey
from densevit.data.coco import CocoDataset
from densevit.data.coco_file import BOXED, labels_of, read_coco
from densevit.data.findings import Findings, describe
from densevit.data.masks import value_of
from densevit.data.segmentation import SegDataset
from densevit.errors import UserError

MOST_BOXED = 0.25  # the share of objects without a mask up to which a mask head is trained


@dataclass
class Split:
    name: str
    dataset: CheckedDataset
    survey: Survey


def check_config(config: Config, splits: Sequence[str] = ("train", "val")) -> list[str]:
    """Raises `UserError` for faults, and returns the notes that the run's log should carry."""
    findings = survey_config(config, splits)[1]
    findings.raise_faults()
    return describe(findings.notes)


def survey_config(config: Config, names: Sequence[str]) -> tuple[list[Split], Findings]:
    """The splits that use our data sets, and all that is wrong with them or between them and the model."""
    if not config.get("model"):
        raise UserError("The config has no model. Use a whole config, not one of its bases.")
    splits, findings = [], Findings()
    for name in names:
        for options in datasets_in(config.get(f"{name}_dataloader")):
            dataset = _build_lazily(config, options)
            if isinstance(dataset, CheckedDataset):
                splits.append(Split(name, dataset, dataset.survey()))
                findings.include(splits[-1].survey.findings)
            else:
                _check_host_dataset(dataset, findings)
    if not predicts_masks(config.model):
        findings.notes = {problem: items for problem, items in findings.notes.items() if BOXED not in problem}
    for split in splits:
        _check_heads(config, split, findings)
        if isinstance(split.dataset, SegDataset):
            _check_segmentor(config, split.name, split.dataset, findings)
        elif isinstance(split.dataset, CocoDataset):
            _check_detector(config, split, findings)
    for split in splits[1:]:
        _compare(splits[0], split, findings)
    for name in names:
        _check_joined(config, name, [split.dataset for split in splits if split.name == name], findings)
    return splits, findings


def _build_lazily(config: Config, options: dict[str, Any]) -> Any:
    """A data set with its pipeline, which has not yet read its files. None if it cannot be built so."""
    try:
        with DefaultScope.overwrite_default_scope(config.get("default_scope")):
            return DATASETS.build(dict(options, lazy_init=True))
    except (TypeError, KeyError, ValueError, AssertionError) as error:
        if isinstance(error, TypeError) and "lazy_init" in str(error):
            return None
        raise UserError(f"Could not build the data set {options.get('type')}: {error}") from error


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
    for head in class_heads(config.model):
        if head["num_classes"] != count:
            findings.fault(
                f"{head.get('type', 'The model')} has num_classes={head['num_classes']}, but the data set's "
                f"metainfo has {count} classes. Make them agree. {INIT}"
            )
    absent = [name for label, name in enumerate(split.dataset.classes) if not split.survey.amounts[label]]
    if absent and split.name == "train" and not split.survey.findings.faults:
        findings.note("Classes do not occur in the training data.", *map(repr, absent))


def _check_segmentor(config: Config, name: str, dataset: SegDataset, findings: Findings) -> None:
    users = [(head, "ignore_index") for head in class_heads(config.model)]
    users += [(part, "seg_pad_val") for part in dicts_in(config.model) if "seg_pad_val" in part]
    users += [
        (metric, "ignore_index") for metric in dicts_in(config.get(f"{name}_evaluator")) if "type" in metric
    ]
    for part, key in users:
        if part.get(key, 255) != dataset.ignore_index:
            findings.fault(
                f"{part.get('type')} has {key}={part.get(key, 255)}, but the data set marks ignored pixels "
                f"with {dataset.ignore_index}. Make them agree. {INIT}"
            )
    if any(type(step).__name__ == "LoadAnnotations" for step in dataset.pipeline.transforms):
        findings.fault(
            "mmseg's LoadAnnotations does not know how densevit.SegDataset reads masks. "
            "Put dict(type='densevit.LoadMask') in its place in the pipelines."
        )


def _check_detector(config: Config, split: Split, findings: Findings) -> None:
    survey = split.survey
    if predicts_masks(config.model) and survey.boxed > MOST_BOXED * survey.amounts.total():
        findings.fault(
            f"{split.dataset.ann_file}: {survey.boxed:,} of {survey.amounts.total():,} objects have no "
            f"mask, but the model has a mask head. Use a detector without one. {INIT}"
        )
    loading = [step for step in split.dataset.pipeline.transforms if getattr(step, "with_mask", False)]
    if survey.encoded and not all(step.poly2mask for step in loading):
        findings.fault(
            f"{split.dataset.ann_file}: {survey.encoded:,} objects have RLE masks, which LoadAnnotations "
            "ignores with poly2mask=False. Set it to True."
        )
    cap = min((part[key] for part, key in detection_caps(config.model)), default=survey.most_objects)
    if survey.most_objects > cap:
        findings.note(
            f"An image has {survey.most_objects} objects, and the model finds at most {cap}. {INIT}"
        )


def _compare(first: Split, other: Split, findings: Findings) -> None:
    one, two = first.dataset, other.dataset
    if one.classes != two.classes:
        findings.fault(
            f"The {first.name} and {other.name} data sets differ in their classes or in their order, so "
            "scores would be for the wrong ones. Give both the same metainfo."
        )
    elif isinstance(one, SegDataset) and isinstance(two, SegDataset):
        _compare_masks(one, two, f"{first.name} and {other.name}", findings)
    if first.name == "train" != other.name:
        trained = {sample["img_path"] for sample in first.survey.samples}
        if both := [sample["img_path"] for sample in other.survey.samples if sample["img_path"] in trained]:
            findings.note(f"Images are in both train and {other.name}, which flatters the scores.", *both)


def _compare_masks(one: SegDataset, two: SegDataset, names: str, findings: Findings) -> None:
    if one.class_values and two.class_values and list(one.class_values) != list(two.class_values):
        return  # each split spells out an encoding of its own
    for index, (colour, mask) in two.colours.items():
        one.check_colour(index, colour, mask, findings)
    for code in sorted(one.present & two.present):
        if one.table.get(code) != two.table.get(code):
            findings.fault(
                f"The {names} data sets read mask values differently. Give both the same class_values, "
                f"ignored_values and reduce_zero_label. {INIT}",
                value_of(code),
            )


def _check_joined(config: Config, name: str, datasets: list[CheckedDataset], findings: Findings) -> None:
    """ConcatDataset wants equal metainfo, and ours holds each file's own category ids."""
    ids = {tuple(dataset.metainfo.get("category_ids", ())) for dataset in datasets}
    ignored = [part.get("ignore_keys") or () for part in dicts_in(config.get(f"{name}_dataloader"))]
    if len(ids) > 1 and not any("category_ids" in keys for keys in ignored):
        findings.fault(
            f"The {name} files differ in their category ids, which ConcatDataset refuses. Classes go by "
            "name, so give it ignore_keys=['category_ids']."
        )
