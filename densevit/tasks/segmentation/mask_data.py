"""Adapts a segmentation config to folders of images and masks, and checks the two against each other."""

from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.configure.overrides import datasets_in, dicts_in
from densevit.configure.parts import class_heads, replace_steps
from densevit.data.checked import INIT
from densevit.data.discovery.class_lists import find_class_list
from densevit.data.discovery.encoding import find_encoding
from densevit.data.discovery.mask_layout import find_mask_splits
from densevit.data.findings import Findings, listing
from densevit.data.masks import value_of
from densevit.data.pairing import pair_files
from densevit.data.segmentation import ADE_FOLDER, SegDataset
from densevit.tasks.base import FoundData, Split

_ENCODING = ("metainfo", "class_values", "ignored_values", "reduce_zero_label", "ignore_index")


def use_mask_folders(config: Config, root: Path, changes: list[str]) -> FoundData:
    root = root / ADE_FOLDER if (root / ADE_FOLDER).is_dir() else root
    splits = {
        role: dict(data_root=str(root), **found) for role, found in find_mask_splits(root, changes).items()
    }
    encoding = _encoding(config, root, splits, changes)
    ignore_index = encoding.get("ignore_index", 255)
    replace_steps(config, LoadImageFromFile="densevit.LoadImage", LoadAnnotations="densevit.LoadMask")
    config.val_evaluator = config.test_evaluator = dict(type="densevit.IoUMetric", iou_metrics=["mIoU"])
    steps = [
        step
        for step in dicts_in(config.train_dataloader)
        if str(step.get("type")).split(".")[-1] == "RandomCrop"
    ]
    for part in (*class_heads(config.model), *steps, config.val_evaluator, config.test_evaluator):
        if part.get("ignore_index", 255) != ignore_index:
            part["ignore_index"] = ignore_index
    for part in dicts_in(list(config.values())):
        if "seg_pad_val" in part:
            part["seg_pad_val"] = ignore_index
    image_folder, mask_folder = (str(root / folder) for folder in splits["train"]["data_prefix"].values())
    images, masks = pair_files(image_folder, mask_folder, splits["train"].get("mask_suffix", ""))
    datasets = {role: dict(type="densevit.SegDataset", **found, **encoding) for role, found in splits.items()}
    return datasets, sorted(images.keys() & masks.keys())


def _encoding(
    config: Config, root: Path, splits: dict[str, dict[str, Any]], changes: list[str]
) -> dict[str, Any]:
    if root.name == ADE_FOLDER or (root / "objectInfo150.txt").is_file():
        changes.append("The data is ADE20K: its classes are stored as 1 to 150, and 0 is ignored.")
        return dict(reduce_zero_label=True)
    listed = find_class_list(root)
    [before] = datasets_in(config.train_dataloader)
    own = {key: before[key] for key in _ENCODING if key in before}
    if not listed and "classes" in own.get("metainfo", {}):
        datasets = [
            SegDataset(**found, **own, skip_missing=True, lazy_init=True) for found in splits.values()
        ]
        fits = not any(dataset.survey().findings.faults for dataset in datasets)
        if fits and len(datasets[0].survey().amounts) == len(datasets[0].classes):
            changes.append(
                "The folder names no classes, and the config's own fit its masks, so they are kept."
            )
            return own

    findings, masks = Findings(), []
    for found in splits.values():
        masks += SegDataset(**found, metainfo=dict(classes=["any"]), lazy_init=True).inspect(findings)
    if not masks:
        findings.raise_faults()
    classes, ignored = find_encoding(masks, listed, changes)
    table = listing([f"{value_of(code)} = {name!r}" for code, name in classes.items()], 12)
    changes.append(f"Mask values{f', by {listed.path.name}' if listed else ''}: {table}")
    encoding = dict(metainfo=dict(classes=[*classes.values()]), class_values=[*map(value_of, classes)])
    if ignored:
        encoding["ignored_values"] = [*map(value_of, ignored)]
        changes.append(f"Pixels of the values {encoding['ignored_values']} are ignored.")
    return encoding | (dict(ignore_index=65535) if len(classes) > 255 else {})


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
