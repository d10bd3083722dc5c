"""Adapts a segmentation config to masks or polygons, and checks the two against each other."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.configure.overrides import datasets_in, dicts_in
from densevit.configure.parts import class_heads, replace_steps, type_name
from densevit.data.checked import INIT, Survey
from densevit.data.discovery.class_lists import BACKGROUND, find_class_list
from densevit.data.discovery.encoding import Encoding, colours_are_labels, find_encoding, two_classes
from densevit.data.discovery.meanings import as_instances, object_classes
from densevit.data.discovery.proposal import Stated, propose
from densevit.data.discovery.splits import settle_splits
from densevit.data.findings import Findings, listing
from densevit.data.masks import LOSSY_SUFFIXES, value_of
from densevit.data.segmentation import ADE_FOLDER, Mask, SegDataset, in_colours
from densevit.data.sources.samples import pair_source
from densevit.data.sources.source import PICTURE_FORMATS, Source
from densevit.tasks.base import FoundData, Split, datasets_of

# The labelIds of the 19 classes that Cityscapes scores, in their order.
_CITYSCAPES = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_ENCODING = (
    "metainfo",
    "class_values",
    "ignored_values",
    "reduce_zero_label",
    "ignore_index",
    "threshold",
    "by_colour",
    "resize_masks",
)


def use_masks(config: Config, root: Path, stated: Stated, changes: list[str]) -> FoundData:
    root = root / ADE_FOLDER if (root / ADE_FOLDER).is_dir() and not stated.labels else root
    source = propose(str(root), stated, True, changes)
    if root.name == ADE_FOLDER or (root / "objectInfo150.txt").is_file():
        changes.append("The data is ADE20K: its classes are stored as 1 to 150, and 0 is ignored.")
        source, encoding = replace(source, keep_copies=True), dict[str, Any](reduce_zero_label=True)
    elif source.format in PICTURE_FORMATS:
        source, encoding = _encoding(config, root, source, stated, changes)
    else:
        names = object_classes(str(root), source, changes)
        first = next((name for name in names if name.strip("_").lower() in BACKGROUND), "background")
        encoding = dict(metainfo=dict(classes=[first, *(name for name in names if name != first)]))
        changes.append(f"The objects are drawn as masks, and what lies outside them all is {first!r}.")
    source = settle_splits(str(root), source, pair_source(str(root), source), changes)
    if len(encoding.get("metainfo", {}).get("classes", ())) > 255:
        encoding.setdefault("ignore_index", 65535)
    ignore_index = encoding.get("ignore_index", 255)
    replace_steps(config, LoadImageFromFile="densevit.LoadImage", LoadAnnotations="densevit.LoadMask")
    config.val_evaluator = config.test_evaluator = dict(type="densevit.IoUMetric", iou_metrics=["mIoU"])
    steps = [step for step in dicts_in(config.train_dataloader) if type_name(step) == "RandomCrop"]
    for part in (*class_heads(config.model), *steps, config.val_evaluator, config.test_evaluator):
        if part.get("ignore_index", 255) != ignore_index:
            part["ignore_index"] = ignore_index
    for part in dicts_in(list(config.values())):
        if "seg_pad_val" in part:
            part["seg_pad_val"] = ignore_index
    return datasets_of(source, type="densevit.SegDataset", data_root=str(root), **encoding)


def _encoding(
    config: Config, root: Path, source: Source, stated: Stated, changes: list[str]
) -> tuple[Source, dict[str, Any]]:
    def datasets(**options: Any) -> dict[str, SegDataset]:
        found = datasets_of(
            replace(source, keep_copies=True), data_root=str(root), skip_missing=True, **options
        )
        return {role: SegDataset(**each, lazy_init=True) for role, each in found.items()}

    labels = [sample.label for sample in pair_source(str(root), source).samples if sample.label]
    listed = find_class_list(root, labels)
    [before] = datasets_in(config.train_dataloader)
    own = {key: before[key] for key in _ENCODING if key in before}
    if not listed and "classes" in own.get("metainfo", {}):
        surveys = [dataset.survey() for dataset in datasets(**own).values()]
        fits = not any(survey.findings.faults for survey in surveys)
        if fits and len(surveys[0].amounts) == len(own["metainfo"]["classes"]):
            changes.append(
                "The folder names no classes, and the config's own fit its masks, so they are kept."
            )
            return source, own

    survey, soft = Survey(), any(label.lower().endswith(LOSSY_SUFFIXES) for label in labels)
    unnamed = datasets(metainfo=dict(classes=["any"]), resize_masks=True)
    splits = {role: dataset.inspect(survey, soft) for role, dataset in unnamed.items()}
    masks = [mask for found in splits.values() for mask in found]
    if not masks:
        Findings(survey.findings.notes | survey.findings.faults).raise_faults()
    options: dict[str, Any] = dict(by_colour=True) if colours_are_labels(masks) else {}
    masks = [*map(in_colours, masks)] if options else masks
    options |= dict(resize_masks=True) if any(dataset.resized for dataset in unnamed.values()) else {}
    if found := not listed and _cityscapes(masks):
        changes.append("The data is laid out as Cityscapes, so its 19 scored classes are used.")
    elif (source := as_instances(str(root), source, stated, True, changes, listed)).format == "instances":
        present = {code for _, _, values in masks for code in values}
        found = two_classes(listed, 1, [255] if {1, 255} <= present and 254 not in present else [])
    else:
        found = find_encoding(masks, listed, changes)
    classes, ignored, threshold = found
    # A test split may come with blank masks in place of its labels.
    tested = {code for _, _, values in splits.get("test", ()) for code in values}
    if tested and len(tested - {*ignored}) < 2 and tested <= {*ignored, 0}:
        changes.append("The test split's masks are blank, so it is not used.")
        source = source.without("test")
    options["metainfo"] = dict(classes=[*classes.values()])
    if threshold:
        options["threshold"] = threshold
    else:
        table = listing([f"{value_of(code)} = {name!r}" for code, name in classes.items()], 12)
        changes.append(f"Mask values{f', by {listed.path.name}' if listed else ''}: {table}")
        options["class_values"] = [*map(value_of, classes)]
    if ignored:
        options["ignored_values"] = [*map(value_of, ignored)]
        changes.append(
            f"Pixels of these values are ignored: {listing([*map(str, map(value_of, ignored))], 12)}"
        )
    return source, options


def _cityscapes(masks: list[Mask]) -> Encoding | None:
    from mmseg.datasets import CityscapesDataset

    present = {code for _, _, values in masks for code in values}
    names, path = CityscapesDataset.METAINFO["classes"], masks[0][1]
    if (
        path.endswith(("_gtFine_labelIds.png", "_gtCoarse_labelIds.png"))
        and len(present & set(_CITYSCAPES)) > 1
    ):
        return Encoding(
            dict(zip(_CITYSCAPES, names, strict=True)), [n for n in (*range(34), 255) if n not in _CITYSCAPES]
        )
    if path.endswith("_labelTrainIds.png") and present <= {*range(19), 255}:
        return Encoding(dict(enumerate(names)), [255])
    return None


def check_masks(config: Config, splits: list[Split], findings: Findings) -> None:
    ours = [(split.name, split.dataset) for split in splits if isinstance(split.dataset, SegDataset)]
    for name, dataset in ours:
        _check_segmentor(config, name, dataset, findings)
        if dataset is not ours[0][1] and dataset.classes == ours[0][1].classes:
            _compare_masks(ours[0][1], dataset, f"{ours[0][0]} and {name}", findings)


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
