"""The objects of a data set, in whichever format, with the files and sizes of their images."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from densevit.data.checked import CheckedDataset, Survey
from densevit.data.coco_file import CocoFile, CocoImage, read_coco
from densevit.data.findings import Findings
from densevit.data.formats import read_each
from densevit.data.holdout import is_in_part
from densevit.data.images import size_mismatch
from densevit.data.pairing import files_below
from densevit.data.sources.samples import ImageFinder, Sample
from densevit.data.sources.source import SET_FORMATS
from densevit.errors import UserError


class Located(NamedTuple):
    entry: CocoImage
    path: str
    width: int
    height: int


def read_objects(dataset: CheckedDataset, survey: Survey) -> tuple[CocoFile, list[Located]]:
    """The categories and what is wrong with the label files, and each sound image of the split."""
    source, findings, root = dataset.source, Findings(), dataset.root
    if source:
        samples = dataset.samples(survey)
        files = {name: dataset.pair().files[name] for name in sorted({s.label for s in samples if s.entry})}
    else:
        root, files = dataset.data_prefix.get("img", root), {"": read_coco(dataset.ann_file)}
        survey.files.add(dataset.ann_file)
        samples = [*_find_files(dataset, files[""], os.path.abspath(root), findings)]
    start = os.path.join(os.path.abspath(root), "")
    paths = [os.path.join(start, sample.image) for sample in samples]
    sound = []
    for sample, path, fact in zip(samples, paths, dataset.inspect_images(root, paths, findings), strict=True):
        if isinstance(fact, UserError):
            dataset.report_missing(findings, "Images that cannot be used", fact)
        else:
            sound.append((sample, path, fact))
    entries = [sample.entry for sample, _, _ in sound if sample.entry]
    if source and source.format not in SET_FORMATS:
        files[""] = read_each(root, source, dataset.split, [(s.label, (f[0], f[1])) for s, _, f in sound])
        entries = files[""].images
    located, seen = [], set()
    for (sample, path, fact), entry in zip(sound, entries, strict=True):
        if path in seen:
            findings.note("Images are listed more than once, each time with its own objects.", entry.file)
        seen.add(path)
        labels = "its entry" if sample.entry else f"the size in {sample.label}"
        if entry.width and (mismatch := size_mismatch(path, fact, (entry.width, entry.height), labels)):
            findings.fault(
                "Images differ in size from their entries, so labels would land in the wrong place. "
                "Export the images and labels again together.",
                mismatch,
            )
        else:
            located.append(Located(entry, path, fact[0], fact[1]))
    survey.files.update(paths)
    whole = CocoFile({}, set(), entries, Findings())
    for name, file in files.items():
        whole.categories |= {
            key: value for key, value in file.categories.items() if key not in whole.categories
        }
        whole.parents |= file.parents
        (survey.findings if name else whole.findings).include(file.findings, name)
    whole.findings.include(findings)
    return whole, located


def _find_files(dataset: CheckedDataset, file: CocoFile, folder: str, findings: Findings) -> Iterator[Sample]:
    """For a data set that names one COCO file and one folder."""
    owners: dict[str, str] = {}
    finder = None
    for entry in file.images:
        if not is_in_part(entry.file, dataset.holdout):
            continue
        found = [os.path.join(folder, entry.file)]
        if not os.path.isfile(found[0]):
            finder = finder or ImageFinder(files_below(folder).values())
            found = finder.nearest(entry.file)
        if not found or (len(found) > 1 and found[0].count("/") == found[1].count("/")):
            dataset.report_missing(findings, f"Images missing from {folder}", f"{entry.file} (id {entry.id})")
        elif owners.setdefault(found[0], entry.file) != entry.file:
            problem = "Different file names lead to one image. Mend them."
            findings.fault(problem, f"{owners[found[0]]} and {entry.file}")
        elif not dataset.is_left_out(found[0]):
            yield Sample(found[0], "", entry)
