"""Images with a class for each pixel, from masks or from polygons."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from densevit.data.cache import inspect_files
from densevit.data.checked import INIT, CheckedDataset, Survey
from densevit.data.coco_file import BOXED, MOST_BOXED, labels_of
from densevit.data.drawn import Drawing, count_pixels
from densevit.data.findings import Findings, listing
from densevit.data.formats.common import IGNORED
from densevit.data.holdout import is_in_part
from densevit.data.images import size_mismatch
from densevit.data.masks import code_of, inspect_mask, value_of
from densevit.data.objects import read_objects
from densevit.data.pairing import by_stem, normal, pair_files
from densevit.data.sources.source import PICTURE_FORMATS
from densevit.data.text import read_lines
from densevit.errors import UserError
from densevit.registry import DATASETS

ADE_FOLDER = "ADEChallengeData2016"
ADE_HELP = f"""ADE20K is expected as
    {ADE_FOLDER}/images/{{training,validation}}/*.jpg
    {ADE_FOLDER}/annotations/{{training,validation}}/*.png
Fetch it with `densevit download ade20k`, or give its folder with --data-root.
For data of your own, write a config with `densevit init CONFIG --data-root DIR --out FILE`."""

Mask = tuple[str, str, dict[int, tuple[int, int, int | None]]]  # image path, mask path, inspect_mask's values


def in_colours(mask: Mask) -> Mask:
    """A palette file's values by their colours."""
    merged: dict[int, tuple[int, int, int | None]] = {}
    for index, (pixels, runs, colour) in mask[2].items():
        before = merged.get(code := index if colour is None else colour, (0, 0))
        merged[code] = before[0] + pixels, before[1] + runs, None
    return mask[0], mask[1], merged


@DATASETS.register_module()
class SegDataset(CheckedDataset):
    """A `source`, or images in `data_prefix["img_path"]` with masks in `data_prefix["seg_map_path"]`.

    `class_values` gives the number or "#rrggbb" that stands for each class in the masks. It defaults to
    0, 1, ..., or 1, 2, ... with `reduce_zero_label`, or 0 and 255 for two classes stored so. Pixels of
    `ignored_values` get the label `ignore_index`. `ann_file` may list the stems or images to use, one a line.
    With a `threshold`, values from it on are the second of two classes. `by_colour` reads a palette file's
    colours, not its indices. Objects go by their names, and what lies outside them all is the first class.
    `mask_suffix` follows an image's stem in its mask's name. `resize_masks` resizes a mask that has its
    image's proportions but not its size. With over 255 classes, `init` sets `ignore_index` to 65535.
    """

    unit = "pixels"

    def __init__(
        self,
        data_root: str = "",
        class_values: Sequence[int | str] | None = None,
        ignored_values: Sequence[int | str] = (),
        reduce_zero_label: bool = False,
        ignore_index: int = 255,
        mask_suffix: str = "",
        threshold: int | None = None,
        by_colour: bool = False,
        resize_masks: bool = False,
        **kwargs: Any,
    ) -> None:
        self.class_values = class_values
        self.ignored_values = ignored_values
        self.reduce_zero_label = reduce_zero_label
        self.ignore_index = ignore_index
        self.mask_suffix = mask_suffix
        self.threshold = threshold
        self.by_colour = by_colour
        self.resize_masks = resize_masks
        self.resized: dict[str, tuple[int, int]] = {}  # the size that each mask of another size is given
        self.present: set[int] = set()
        self.table: dict[int, int] = {}
        self.colours: dict[int, tuple[int, str]] = {}  # each palette index's colour, and a mask that has it
        inner = os.path.join(data_root or "", ADE_FOLDER)
        super().__init__(data_root=inner if os.path.isdir(inner) else os.fspath(data_root or ""), **kwargs)

    @staticmethod
    def benchmark() -> dict[str, Any]:
        from mmseg.datasets import ADE20KDataset

        return ADE20KDataset.METAINFO

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        palette = info.pop("palette", None)
        table = {index: self.table[code] for index, code in palette.items()} if palette else self.table
        return dict(info, label_table=table, reduce_zero_label=self.reduce_zero_label, seg_fields=[])

    def survey(self) -> Survey:
        survey = Survey()
        if self.source and self.source.format not in PICTURE_FORMATS:
            return self._survey_objects(survey)
        if self.test_mode and not self.source and set(self.data_prefix) == {"img_path"}:
            return self._survey_images(survey)
        stored = self.inspect(survey, soft=self.threshold is not None)
        masks = [*map(in_colours, stored)] if self.by_colour else stored
        for _, mask, values in masks:
            for code, (_, _, colour) in values.items():
                if colour is not None and self.threshold is None:
                    self.colours.setdefault(code, (colour, mask))
                    self.check_colour(code, colour, mask, survey.findings)
        self.present = {code for _, _, values in masks for code in values}
        self.table = self._make_table()
        for (image, mask, values), (_, _, indices) in zip(masks, stored, strict=True):
            survey.samples.append(dict(img_path=image, seg_map_path=mask))
            if mask in self.resized:
                survey.samples[-1].update(mask_size=self.resized[mask])
            if self.by_colour:
                palette = {index: facts[2] for index, facts in indices.items() if facts[2] is not None}
                survey.samples[-1].update(palette=palette)
            if unknown := [str(value_of(code)) for code in values if code not in self.table]:
                survey.findings.fault(
                    f"Masks hold values outside the {len(self.classes)} classes. List each in class_values "
                    f"or ignored_values. {INIT}",
                    f"{mask}: {listing(unknown)}",
                )
            self._count(
                survey, [(self.table.get(code, self.ignore_index), v[0]) for code, v in values.items()]
            )
        if masks and not survey.findings.faults:
            self._check_fit(survey, masks)
        return survey

    def _survey_images(self, survey: Survey) -> Survey:
        """A test set whose masks are not published."""
        paths = [image for image, _ in self._pairs(survey.findings, with_masks=False)]
        facts = self.inspect_images(self.data_prefix["img_path"], paths, survey.findings)
        for path, fact in zip(paths, facts, strict=True):
            if isinstance(fact, UserError):
                self.report_missing(survey.findings, "Images that cannot be used", fact)
            else:
                survey.samples.append(dict(img_path=path))
        survey.files.update([self.ann_file], paths)
        if not survey.samples:
            survey.findings.fault(f"No usable image in {self.data_prefix['img_path']}.")
        return survey

    def _count(self, survey: Survey, pixels: list[tuple[int, int]]) -> None:
        """Adds the labels of the newest sample, each with its number of pixels. Codes may share a label."""
        amounts: Counter[int] = Counter()
        for label, count in pixels:
            amounts[label] += count
        survey.ignored += amounts.pop(self.ignore_index, 0)
        survey.count(survey.samples[-1]["img_path"], amounts)

    def _survey_objects(self, survey: Survey) -> Survey:
        assert self.source
        file, located = read_objects(self, survey)
        labels = {"_background_": 0, **labels_of(self.classes), IGNORED: self.ignore_index}
        used = {name for each in located for name in each.entry.counts}
        if others := sorted(used - set(labels)):
            file.findings.fault(f"Objects are of none of the config's classes. {INIT}", *map(repr, others))
        total = sum(sum(each.entry.counts.values()) for each in located)
        if (boxed := sum(sum(each.entry.boxed.values()) for each in located)) > MOST_BOXED * total:
            file.findings.fault(
                f"{boxed:,} of {total:,} objects are boxes, which do not say what each pixel is. "
                "Start from a detection config."
            )
            survey.findings.notes = {
                key: items for key, items in survey.findings.notes.items() if BOXED not in key
            }
        in_order = self.source.format in ("labelme", "cvat")
        drawings = [
            Drawing(entry.packed, width, height, labels, in_order) for entry, _, width, height in located
        ]
        for each, drawing, pixels in zip(
            located, drawings, count_pixels(f"drawn-{self.split}", self.root, drawings), strict=True
        ):
            survey.samples.append(dict(img_path=each.path, drawing=drawing))
            survey.empty += not each.entry.counts
            self._count(survey, [*pixels.items()])
        if not located:
            file.findings.fault("None of its images is left to use.")
        survey.findings.include(file.findings, self.place)
        return survey

    def inspect(self, survey: Survey, soft: bool) -> list[Mask]:
        """The sound pairs of this split, with the values in each mask. Needs no classes."""
        findings, folders = survey.findings, (self.root, self.root)
        if self.source:
            samples = self.samples(survey)
            pairs = [(os.path.join(self.root, s.image), os.path.join(self.root, s.label)) for s in samples]
        else:
            pairs = list(self._pairs(findings))
            folders = self.data_prefix["img_path"], self.data_prefix["seg_map_path"]
            survey.files.update([self.ann_file], *pairs)
        images = self.inspect_images(folders[0], [image for image, _ in pairs], findings)
        paths, kind = [mask for _, mask in pairs], "soft masks" if soft else "masks"
        labels = inspect_files(kind, folders[1], paths, partial(inspect_mask, soft=soft))
        masks = []
        for (image_path, mask_path), image, mask in zip(pairs, images, labels, strict=True):
            if isinstance(image, UserError) or isinstance(mask, UserError):
                error = image if isinstance(image, UserError) else mask
                self.report_missing(findings, "Pairs with a file that cannot be used", error)
                continue
            if mismatch := size_mismatch(image_path, image, mask[:2], mask_path):
                # Resizing rounds a side to whole pixels.
                is_scaled = abs(image[0] * mask[1] - image[1] * mask[0]) <= max(*image[:2], *mask[:2])
                if is_scaled and self.resize_masks:
                    self.resized[mask_path] = image[0], image[1]
                    findings.note("Masks are resized to their images.", mismatch)
                else:
                    remedy = "Set resize_masks=True, or export" if is_scaled else "Export"
                    findings.fault(
                        f"Images and their masks differ in size. {remedy} them again at one size.", mismatch
                    )
            masks.append((image_path, mask_path, mask[2]))
        if not masks:
            findings.fault(
                f"No usable pair of an image in {folders[0]} and a mask of the same stem in {folders[1]}."
            )
        return masks

    def check_colour(self, index: int, colour: int, mask: str, findings: Findings) -> None:
        """Refuses a `mask`, of any split, whose palette disagrees with this split's."""
        own, example = self.colours.get(index, (colour, mask))
        if own != colour:
            findings.fault(
                "Masks differ in their palettes, so an index may not mean one class. Save them with one "
                "palette or as plain indices. If the colours are the labels, set by_colour=True.",
                f"index {index} in {mask} and {example}",
            )

    def _pairs(self, findings: Findings, with_masks: bool = True) -> Iterator[tuple[str, str]]:
        """Without masks, each image is paired with itself."""
        keys = "img_path", "seg_map_path" if with_masks else "img_path"
        if not set(keys) <= set(self.data_prefix):
            raise UserError("SegDataset needs data_prefix=dict(img_path=FOLDER, seg_map_path=FOLDER).")
        folders = self.data_prefix[keys[0]], self.data_prefix[keys[1]]
        for path in (*folders, self.ann_file):
            if path and not os.path.exists(path):
                remedy = "Give the data's folder with --data-root." if self.has_own_classes else ADE_HELP
                raise UserError(f"{path} does not exist. {remedy}")
        images, masks = pair_files(*folders, self.mask_suffix) if with_masks else [by_stem(folders[0])] * 2
        stems = images.keys() | masks.keys()
        if self.ann_file:
            listed = {normal(line) for line in read_lines(Path(self.ann_file)) if line}
            stems = {
                stem if name not in stems and (stem := os.path.splitext(name)[0]) in stems else name
                for name in listed
            }
        for stem in sorted(stem for stem in stems if is_in_part(stem, self.holdout)):
            image, mask = images.get(stem, []), masks.get(stem, [])
            if len(image) > 1 or len(mask) > 1:
                findings.fault(
                    "Files share a stem, so their pairing is unclear. Keep one.", ", ".join(image + mask)
                )
            elif not image and not mask:
                self.report_missing(findings, f"Lines of {self.ann_file} that name no image or mask", stem)
            elif not image:
                self.report_missing(findings, "Masks without an image", mask[0])
            elif not mask:
                self.report_missing(findings, "Images without a mask", image[0])
            elif not self.is_left_out(image[0]):
                yield image[0], mask[0]

    def _make_table(self) -> dict[int, int]:
        """The label of each code that may occur."""
        count, first = len(self.classes), int(self.reduce_zero_label)
        if not count <= self.ignore_index < 2**16:
            raise UserError(
                f"ignore_index={self.ignore_index} must lie between the {count} classes and 65535. {INIT}"
            )
        ignored = {code_of(value) for value in self.ignored_values} | ({0} if first else set())
        if self.threshold is not None:
            if count != 2:
                raise UserError(f"A threshold makes two classes, and the config has {count}. {INIT}")
            cut = {code: int(code >= self.threshold) for code in self.present}
            return cut | dict.fromkeys(ignored, self.ignore_index)
        if self.class_values is not None:
            codes = [code_of(value) for value in self.class_values]
        elif count == 2 and self.present == {0, 255} and not ignored:
            codes = [0, 255]
        else:
            codes = list(range(first, first + count))
        if len(codes) != count or len(set(codes) - ignored) != count:
            raise UserError(
                f"Each of the {count} classes needs a mask value of its own that is not ignored, but they "
                f"have {listing([str(value_of(code)) for code in codes], 12)}, and ignored_values and "
                f"reduce_zero_label ignore {sorted(map(str, map(value_of, ignored)))}. {INIT}"
            )
        table = dict.fromkeys(ignored | {self.ignore_index}, self.ignore_index)
        return table | {code: label for label, code in enumerate(codes)}

    def _check_fit(self, survey: Survey, masks: list[Mask]) -> None:
        """Refuses labels that are all valid and yet cannot be what the config means."""
        present = self.present
        shown = listing([str(value_of(code)) for code in sorted(present)], 12)
        last = len(self.classes) - 1
        # Values 0 to n-1 for n classes: counted from 0, whatever a config derived from ADE20K's says.
        shifted = (
            self.reduce_zero_label
            and self.has_own_classes
            and {0, last} <= present
            and last + 1 not in present
        )
        if not survey.amounts or (len(survey.amounts) == 1 and not self.test_mode):
            survey.findings.fault(
                f"The masks in {os.path.dirname(masks[0][1])} hold the values {shown}, which leaves "
                f"{'one class' if survey.amounts else 'no class'} once the ignored ones are taken out "
                f"(reduce_zero_label={self.reduce_zero_label}). {INIT}"
            )
        elif shifted and self.class_values is None and not self.test_mode:
            survey.findings.fault(
                f"The masks hold the values {shown} for {last + 1} classes, so reduce_zero_label=True would "
                "ignore the first class and shift the rest. Set it to False, or confirm it with "
                f"class_values. {INIT}"
            )
        for _, mask, values in masks:
            if all(self.table[code] == self.ignore_index for code in values):
                survey.findings.note("Masks hold only ignored pixels.", mask)
