"""Images with boxes and masks, in COCO's form whatever the format of their files."""

import os
from collections import Counter
from difflib import get_close_matches
from typing import Any

import numpy as np

from densevit.data.checked import INIT, CheckedDataset, Survey
from densevit.data.coco_file import CocoFile, labels_of, region_of, unpack_objects
from densevit.data.findings import listing
from densevit.data.objects import read_objects
from densevit.errors import UserError
from densevit.registry import DATASETS

COCO_HELP = """COCO is expected as
    coco/annotations/instances_{train,val}2017.json
    coco/{train,val}2017/*.jpg
Fetch it with `densevit download coco`, or give its folder with --data-root.
For data of your own, write a config with `densevit init CONFIG --data-root DIR --out FILE`."""


@DATASETS.register_module()
class CocoDataset(CheckedDataset):
    """The images of a `source`, or of `ann_file` in `data_prefix["img"]`. Categories match classes by name.

    A sample's `instances` are for mmdet's LoadAnnotations. Its `objects` are the same ones in COCO's form,
    for the metric, and include those under a pixel wide or high, which mmdet does not train on.

    An object without a mask goes through the pipeline with the outline of its box. If a sample has one,
    `gt_instances.has_mask` tells them apart. `ignore_boxed` is for mask heads that do not read that: it makes
    them ignored instances, as mmdet does. `skip_boxed` is for models that would learn those as the
    background: it leaves their images out. densevit's checks set both for each run.
    """

    unit = "objects"

    def __init__(
        self, *args: Any, ignore_boxed: bool = False, skip_boxed: bool = False, **kwargs: Any
    ) -> None:
        self.ignore_boxed, self.skip_boxed = ignore_boxed, skip_boxed
        super().__init__(*args, **kwargs)

    @staticmethod
    def benchmark() -> dict[str, Any]:
        from mmdet.datasets import CocoDataset

        return CocoDataset.METAINFO

    def filter_data(self) -> list[dict[str, Any]]:
        return [sample for sample in self.data_list if not (self.skip_boxed and "has_boxed" in sample)]

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        objects = unpack_objects(info.pop("packed"), labels_of(self.classes))
        instances = []
        for found in objects:
            x, y, width, height = found["bbox"]
            if width >= 1 and height >= 1:
                box, mask, flag = [x, y, x + width, y + height], region_of(found), found["iscrowd"]
                instances.append(dict(bbox=box, bbox_label=found["label"], ignore_flag=flag, mask=mask))
                if not found["segmentation"] and not flag:
                    instances[-1].update(dict(ignore_flag=1) if self.ignore_boxed else dict(is_boxed=True))
        return dict(info, instances=instances, objects=objects)

    def prepare_data(self, idx: int) -> Any:
        """Every step keeps the labels in line with the objects, so a negative one marks a box on its way."""
        info: dict[str, Any] = self.get_data_info(idx) | dict(is_checked=True)
        if not any(getattr(step, "with_mask", False) for step in self.pipeline.transforms):
            return self.pipeline(info)
        info["instances"] = [
            dict(each, bbox_label=~each["bbox_label"]) if "is_boxed" in each else each
            for each in info["instances"]
        ]
        result = self.pipeline(info) or {}
        if "gt_bboxes_labels" in result:
            result["gt_bboxes_labels"] = np.maximum(labels := result["gt_bboxes_labels"], ~labels)
        truth = getattr(result.get("data_samples"), "gt_instances", None)
        if truth and "labels" in truth and (truth.labels < 0).any():
            truth.has_mask, truth.labels = truth.labels.numpy() >= 0, truth.labels.maximum(~truth.labels)
        return result or None

    def get_cat_ids(self, idx: int) -> list[int]:
        return [instance["bbox_label"] for instance in self.get_data_info(idx)["instances"]]

    def survey(self) -> Survey:
        folder = self.data_prefix.get("img", self.data_root or ".")
        for path in () if self.source else (self.ann_file, folder):
            if not os.path.exists(path):
                remedy = "Give the data's folder with --data-root." if self.has_own_classes else COCO_HELP
                raise UserError(f"{path or 'ann_file'} does not exist. {remedy}")
        if self.source and self.source.format in ("masks", "folders"):
            raise UserError(f"A source of {self.source.format} has no objects for a detector. {INIT}")
        survey = Survey()
        file, located = read_objects(self, survey)
        self._match_classes(file)
        self._metainfo["category_ids"] = file.ids_of(self.classes)
        labels = labels_of(self.classes)
        rules = {} if self.test_mode else self.filter_cfg or {}
        for image, path, width, height in located:
            counts = {labels[name]: count for name, count in image.counts.items() if name in labels}
            if min(width, height) < rules.get("min_size", 0) or (rules.get("filter_empty_gt") and not counts):
                file.findings.note("Images are left out by filter_cfg.", image.file)
                continue
            survey.empty += not counts
            survey.count(path, counts)
            sample = dict(img_id=image.id, img_path=path, width=width, height=height, packed=image.packed)
            if boxed := image.boxed and sum(count for name, count in image.boxed.items() if name in labels):
                survey.boxed += boxed
                sample["has_boxed"] = True
            if image.encoded:
                survey.encoded += sum(count for name, count in image.encoded.items() if name in labels)
            survey.most_objects = max(survey.most_objects, total := sum(counts.values()))
            survey.most_mask_pixels = max(survey.most_mask_pixels, total * width * height)
            survey.samples.append(sample)
        if not survey.samples:
            file.findings.fault(f"None of its images is left to use in {folder or self.root}.")
        elif not survey.amounts and not self.test_mode and not file.findings.faults:
            file.findings.fault("There is no object of the config's classes to train on.")
        survey.findings.include(file.findings, self.place)
        return survey

    def _match_classes(self, file: CocoFile) -> None:
        totals = Counter(name for image in file.images for name in image.counts)
        absent = [name for name in self.classes if name not in file.categories]
        others = [name for name in file.categories if name not in self.classes]
        unused = [name for name in others if totals[name]]
        if not self.has_own_classes and (unused or len(absent) == len(self.classes)):
            file.findings.fault(
                f"The config names no classes, so it stands for COCO's 80, but the file has "
                f"{listing([repr(name) for name in others])}. Write a config for it with "
                "`densevit init CONFIG --data-root DIR --out FILE`."
            )
            return
        by_spelling = {name.casefold(): name for name in others}
        # Other formats, and COCO files that were exported apart, name only the categories that they use.
        is_declared = not self.source or (self.source.format == "coco" and len(self.source.labels) <= 1)
        for name in absent:
            if nearest := get_close_matches(name.casefold(), by_spelling, n=1):
                file.findings.fault(f"It has no category {name!r}. Did you mean {by_spelling[nearest[0]]!r}?")
            elif not is_declared:
                continue
            elif len(absent) == len(self.classes) or (self.has_own_classes and not self.test_mode):
                known = listing([repr(name) for name in file.categories], 20)
                file.findings.fault(
                    f"Classes of the config are not among its categories, which are {known}.", repr(name)
                )
            else:
                file.findings.note("Classes of the config are not among its categories.", repr(name))
        if unused:
            file.findings.note(
                "Categories are not among the config's classes. Their objects are left out.",
                *map(repr, unused),
            )
