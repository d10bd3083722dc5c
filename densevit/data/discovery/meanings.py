"""Works out what a source's objects and classes are."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from densevit.data.checked import Survey
from densevit.data.coco import CocoDataset
from densevit.data.discovery.class_lists import BACKGROUND, ClassList, find_class_list
from densevit.data.discovery.instances import are_instances
from densevit.data.discovery.proposal import Stated
from densevit.data.discovery.questions import Question
from densevit.data.discovery.roles import words_of
from densevit.data.formats.common import IGNORED
from densevit.data.objects import read_objects
from densevit.data.sources.samples import pair_source
from densevit.data.sources.source import PICTURE_FORMATS, Source
from densevit.errors import UserError


def sided_names(classes: Iterable[str]) -> list[str]:
    """Those that a mirror image would change."""
    return [name for name in classes if {"left", "right"} & set(words_of(name))]


def as_instances(
    root: str,
    source: Source,
    stated: Stated,
    dense: bool,
    remarks: list[str],
    listed: ClassList | None = None,
) -> Source:
    """The source with the format "instances", if it has masks that number their objects."""
    if source.format not in PICTURE_FORMATS:
        return source
    masks = [sample.label for sample in pair_source(root, source).samples if sample.label]
    listed = listed if dense else find_class_list(Path(root), masks)
    names = [name for name in (listed.names if listed else ()) if name.strip("_").lower() not in BACKGROUND]
    verdict = source.format == "instances" if stated.format else len(names) < 2 and are_instances(root, masks)
    numbered = "Each value but 0 is one object, and all are of one class:", dict(format="instances")
    if verdict is None and dense:
        options = [("Each value is a class:", dict(format="masks")), numbered]
        raise Question(
            f"The values in masks such as {masks[0]} could be classes, or number objects.", options
        )
    if not verdict and not dense:
        raise Question(
            f"The labels are masks such as {masks[0]}, whose values seem to be classes. For those, "
            "start from a segmentation config. A detector needs a value for each object.",
            [numbered],
        )
    if not verdict:
        return source
    remarks.append("The masks number their objects, which are all of one class.")
    return replace(source, format="instances", names=names if len(names) == 1 and not dense else [])


def object_classes(root: str, source: Source, remarks: list[str]) -> list[str]:
    """The categories of all splits, less those without objects that stand for a parent or the background."""
    options = dict[str, Any](
        source=replace(source, keep_copies=True).options(), metainfo=dict(classes=["any"])
    )
    survey, names, parents, used = Survey(), dict[str, None](), set[str](), set[str]()
    for role in source.roles:
        dataset = CocoDataset(data_root=root, split=role, skip_missing=True, lazy_init=True, **options)
        file = read_objects(dataset, survey)[0]
        survey.findings.include(file.findings)
        own = {name for image in file.images for name in image.counts}
        names |= {name: None for name in file.categories if role == "train" or name in own}
        parents, used = parents | file.parents, used | own
    idle = [
        n
        for n in names
        if n not in used and (n in parents or n.strip("_").lower() in {*BACKGROUND, "ignore"})
    ]
    if idle:
        remarks.append(f"Not classes, being parent or background categories without objects: {idle}")
    if source.format not in ("coco", "yolo") and (empty := [n for n in names if n not in {*used, *idle}]):
        remarks.append(f"Not classes, as they name only points and lines: {empty}")
        idle += empty
    spellings = Counter(name.casefold().rstrip(".") for name in used)
    if twins := sorted(name for name in used if spellings[name.casefold().rstrip(".")] > 1):
        remarks.append(
            f"These classes differ only in their spelling; if they are one, mend the labels: {twins}"
        )
    if not used - {IGNORED}:
        survey.findings.raise_faults()
        raise UserError(f"{os.path.join(root, source.labels[0])} has no labelled objects to train on.")
    return [name for name in names if name not in idle and name != IGNORED]
