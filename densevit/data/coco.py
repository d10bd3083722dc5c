"""Images with boxes and masks in a COCO file."""

import os
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any
from urllib.parse import unquote

from densevit.data.checked import CheckedDataset, Survey
from densevit.data.coco_file import CocoFile, CocoImage, labels_of, read_coco, unpack_objects
from densevit.data.findings import Findings, listing
from densevit.data.holdout import is_in_part
from densevit.data.images import size_mismatch
from densevit.data.pairing import endings, files_below
from densevit.errors import UserError
from densevit.registry import DATASETS

COCO_HELP = """COCO is expected as
    coco/annotations/instances_{train,val}2017.json
    coco/{train,val}2017/*.jpg
Fetch it with `densevit download coco`, or give its folder with --data-root.
For data of your own, write a config with `densevit init CONFIG --data-root DIR --out FILE`."""


@DATASETS.register_module()
class CocoDataset(CheckedDataset):
    """The images of `ann_file`, found in `data_prefix["img"]`, with categories matched to classes by name.

    A sample's `instances` are for mmdet's LoadAnnotations. Its `objects` are the same ones in COCO's form,
    for the metric, and include those under a pixel wide or high, which mmdet does not train on.
    """

    unit = "objects"

    @staticmethod
    def benchmark() -> dict[str, Any]:
        from mmdet.datasets import CocoDataset

        return CocoDataset.METAINFO

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        objects = unpack_objects(info.pop("packed"), labels_of(self.classes))
        instances = []
        for found in objects:
            x, y, width, height = found["bbox"]
            if width >= 1 and height >= 1:
                box, mask = [x, y, x + width, y + height], found["segmentation"]
                instances.append(
                    dict(bbox=box, bbox_label=found["label"], ignore_flag=found["iscrowd"], mask=mask)
                )
        return dict(info, instances=instances, objects=objects)

    def get_cat_ids(self, idx: int) -> list[int]:
        return [instance["bbox_label"] for instance in self.get_data_info(idx)["instances"]]

    def survey(self) -> Survey:
        folder = self.data_prefix.get("img", self.data_root or ".")
        for path in (self.ann_file, folder):
            if not os.path.exists(path):
                remedy = "Give the data's folder with --data-root." if self.has_own_classes else COCO_HELP
                raise UserError(f"{path or 'ann_file'} does not exist. {remedy}")
        file, survey = read_coco(self.ann_file), Survey()
        self._match_classes(file)
        self._metainfo["category_ids"] = file.ids_of(self.classes)
        labels = labels_of(self.classes)
        rules = {} if self.test_mode else self.filter_cfg or {}
        for image, path, width, height in self._locate(file, folder):
            counts = {labels[name]: count for name, count in image.counts.items() if name in labels}
            if min(width, height) < rules.get("min_size", 0) or (rules.get("filter_empty_gt") and not counts):
                file.findings.note("Images are left out by filter_cfg.", image.file)
                continue
            survey.amounts.update(counts)
            survey.images.update(counts.keys())
            survey.boxed += sum(count for name, count in image.boxed.items() if name in labels)
            survey.encoded += sum(count for name, count in image.encoded.items() if name in labels)
            survey.most_objects = max(survey.most_objects, total := sum(counts.values()))
            survey.most_mask_pixels = max(survey.most_mask_pixels, total * width * height)
            survey.samples.append(
                dict(img_id=image.id, img_path=path, width=width, height=height, packed=image.packed)
            )
        if not survey.samples:
            file.findings.fault(f"None of its {len(file.images):,} images is left to use in {folder}.")
        elif not survey.amounts and not self.test_mode and not file.findings.faults:
            file.findings.fault("There is no object of the config's classes to train on.")
        survey.findings.include(file.findings, self.ann_file)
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
        for name in absent:
            if nearest := get_close_matches(name.casefold(), by_spelling, n=1):
                file.findings.fault(f"It has no category {name!r}. Did you mean {by_spelling[nearest[0]]!r}?")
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

    def _locate(self, file: CocoFile, folder: str) -> Iterator[tuple[CocoImage, str, int, int]]:
        """Each sound image of this split, with its path, width and height."""
        images = [image for image in file.images if is_in_part(image.file, self.holdout)]
        found = list(self._find_files(images, os.path.abspath(folder), file.findings))
        facts = self.inspect_images(folder, [path for _, path in found], file.findings)
        for (image, path), fact in zip(found, facts, strict=True):
            if isinstance(fact, UserError):
                self.report_missing(file.findings, "Images that cannot be used", fact)
            elif image.width and (
                mismatch := size_mismatch(path, fact, (image.width, image.height), "its entry")
            ):
                file.findings.fault(
                    "Images differ in size from their entries, so labels would land in the wrong place. "
                    "Export the images and labels again together.",
                    mismatch,
                )
            else:
                yield image, path, fact[0], fact[1]

    def _find_files(
        self, images: list[CocoImage], folder: str, findings: Findings
    ) -> Iterator[tuple[CocoImage, str]]:
        @cache
        def present() -> dict[str, str]:
            return {name.casefold(): path for name, path in files_below(folder).items()}

        owners: dict[str, CocoImage] = {}
        for image in images:
            path: str | None = os.path.join(folder, image.file)
            if not os.path.isfile(path or ""):
                # Tools write the path of their own machine, or a URL: its end is the path in the export.
                ends = endings(image.file) + endings(unquote(image.file))
                path = next((present()[end] for end in ends if end in present()), None)
            if path is None:
                self.report_missing(
                    findings, f"Images missing from {folder}", f"{image.file} (id {image.id})"
                )
                continue
            owner = owners.setdefault(path, image)
            if owner.file != image.file:
                findings.fault(
                    "Different file names lead to one image. Mend them.", f"{owner.file} and {image.file}"
                )
            elif owner is not image:
                findings.note("Images are listed more than once, each time with its own objects.", image.file)
            yield image, path
