"""Pairs a source's images with its labels."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from densevit.data.cache import once
from densevit.data.coco_file import CocoFile, CocoImage
from densevit.data.findings import Findings
from densevit.data.formats import SUFFIXES, read_set
from densevit.data.images import IMAGE_SUFFIXES
from densevit.data.pairing import endings, normal
from densevit.data.sources.patterns import Pattern
from densevit.data.sources.source import SET_FORMATS, Source

UNLABELLED = "Images without labels"
_SUFFIXES = tuple(IMAGE_SUFFIXES)


class Sample(NamedTuple):
    image: str
    label: str  # its label file, or its class's number; empty if it has none
    entry: CocoImage | None = None  # its part of a file that labels many images
    role: str = ""  # where the format itself says


@dataclass
class Pairing:
    samples: list[Sample] = field(default_factory=list)
    files: dict[str, CocoFile] = field(default_factory=dict)  # those that label many images
    orphans: list[tuple[str, str]] = field(default_factory=list)  # label files, and the image each lacks
    findings: Findings = field(default_factory=Findings)


def pair_source(root: str, source: Source) -> Pairing:
    key = repr(
        ("pairs", root, source.format, source.images, source.labels, source.attribute, source.min_score)
    )
    return once(key, lambda: _pair(root, source))


def _pair(root: str, source: Source) -> Pairing:
    pairing = Pairing()
    patterns = [[*map(Pattern, pair)] for pair in zip(source.images, source.labels, strict=True)]
    label_files = [labels.find(root, SUFFIXES[source.format]) for _, labels in patterns]
    taken = set().union(*label_files)
    labelled: dict[str, str] = {}
    candidates: set[str] = set()
    for (images, labels), found in zip(patterns, label_files, strict=True):
        shared = [name for name in labels.fields if name in images.fields]
        pictures = {n: match for n, match in images.find(root, IMAGE_SUFFIXES).items() if n not in taken}
        by_key = _by_fields(pictures, shared)
        for key, names in _by_fields(found, shared).items():
            if source.format in SET_FORMATS:
                _add_sets(root, source, names, by_key.get(key, []), pairing)
                continue
            candidates.update(by_key.get(key, ()))
            for image in by_key.get(key, ()):
                labelled.setdefault(image, names[0])
                if len(names) > 1 or len(by_key[key]) > 1 or labelled[image] != names[0]:
                    clashing = dict.fromkeys([*by_key[key][:3], labelled[image], *names[:3]])
                    pairing.findings.fault(
                        "Files share a stem, so their pairing is unclear. Keep one, or tell them apart with "
                        "the patterns of images and labels.",
                        ", ".join(clashing),
                    )
                    break
        candidates.update(() if source.format in SET_FORMATS else pictures)
    if source.format not in SET_FORMATS:
        # A pattern may also reach folders of other pictures, in which nothing has labels.
        folders = {image.rpartition("/")[0] for image in labelled}
        kept = sorted(image for image in candidates if image.rpartition("/")[0] in folders)
        pairing.samples = [Sample(image, labelled.get(image, "")) for image in kept]
        orphans = sorted(taken - set(labelled.values()))
        pairing.orphans = [(name, name) for name in orphans if not name.endswith("classes.txt")]
    return pairing


def _by_fields(files: dict[str, re.Match[str]], shared: list[str]) -> dict[object, list[str]]:
    found: dict[object, list[str]] = defaultdict(list)
    for name, match in files.items():
        found[match.group(*shared) if shared else ""].append(name)
    return found


def _add_sets(root: str, source: Source, labels: list[str], images: list[str], pairing: Pairing) -> None:
    finder = ImageFinder(images)
    for label in labels:
        if label in pairing.files:
            pairing.findings.fault("Label files match several patterns. Give each one.", label)
        file = pairing.files[label] = read_set(os.path.join(root, label), source)
        owners: dict[str, str] = {}
        for entry in file.images:
            found = finder.nearest(entry.file)
            if not found:
                pairing.orphans.append((label, f"{entry.file} in {label}"))
            elif len(found) > 1 and found[0].count("/") == found[1].count("/"):
                problem = "Entries could be one of several images. Narrow the pattern of images."
                pairing.findings.fault(problem, f"{entry.file}: {found[0]} or {found[1]}")
            elif owners.setdefault(found[0], entry.file) != entry.file:
                problem = "Different file names lead to one image. Mend them."
                pairing.findings.fault(problem, f"{owners[found[0]]} and {entry.file}")
            else:
                pairing.samples.append(Sample(found[0], label, entry))


class ImageFinder:
    """Tools write the path of their own machine, or a URL: its end is the path in the export.

    Some leave out the suffix.
    """

    def __init__(self, images: Iterable[str]) -> None:
        self.by_name = defaultdict(list)
        for image in images:
            name = normal(image.rpartition("/")[2]).casefold()
            self.by_name[name].append(image)
            if not (stem := name.rpartition(".")[0]).endswith(_SUFFIXES):  # a.jpg.png is not a.jpg
                self.by_name[stem].append(image)
        self.by_ending: dict[str, dict[str, list[str]]] = {}

    def nearest(self, listed: str) -> list[str]:
        """The images that share the longest ending with a path, the least deep first."""
        for path in (listed, unquote(listed)):
            name = path.rpartition("/")[2].casefold()
            if len(found := self.by_name.get(name, [])) == 1:
                return found
            if found:
                if name not in self.by_ending:
                    self.by_ending[name] = defaultdict(list)
                    for image in sorted(found, key=lambda image: image.count("/")):
                        for ending in (*endings(image), *endings(image.rpartition(".")[0])):
                            self.by_ending[name][ending].append(image)
                return next(filter(None, map(self.by_ending[name].get, endings(path))))
        return []
