"""The base of data sets that check their files before they give a sample."""

import os
import pickle
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from densevit.data.cache import inspect_files
from densevit.data.findings import Findings
from densevit.data.image_checks import check_images
from densevit.data.image_kind import PICTURE, Profile
from densevit.data.images import Inspected, inspect_image
from densevit.data.palette import make_palette
from densevit.data.sources.division import read_part
from densevit.data.sources.samples import UNLABELLED, Pairing, Sample, pair_source
from densevit.data.sources.source import ROLES, Source
from densevit.data.text import composed
from densevit.errors import UserError, unknown_name

INIT = "`densevit init CONFIG --data-root DIR --out FILE` sets this from the data."
SKIPPABLE = "Mend them, or set skip_missing=True on the data set."


@dataclass
class Survey:
    """One pass over a split. Both counters are by label; `amounts` counts objects or pixels."""

    samples: list[dict[str, Any]] = field(default_factory=list)
    amounts: Counter[int] = field(default_factory=Counter)
    images: Counter[int] = field(default_factory=Counter)
    examples: dict[int, str] = field(default_factory=dict)  # an image of each label
    boxed: int = 0  # objects that came without a mask
    encoded: int = 0  # objects with an RLE mask, crowds aside
    most_objects: int = 0  # in one image
    most_mask_pixels: int = 0  # objects times pixels, in one image
    findings: Findings = field(default_factory=Findings)
    ignored: int = 0  # pixels
    unlabelled: int = 0  # images that are left out for lack of labels
    empty: int = 0  # images that are used and have no object
    files: set[str] = field(default_factory=set)  # the paths of all that are used, or that a finding names

    def count(self, image: str, amounts: Mapping[int, int]) -> None:
        """Adds one image's objects or pixels, by label."""
        for label, amount in amounts.items():
            self.amounts[label] += amount
            self.images[label] += 1
            self.examples.setdefault(label, image)


class CheckedDataset(BaseDataset):
    """Refuses data with faults, in any Runner. With `lazy_init` it touches no file.

    `source` says where the images and labels are (see `Source`), and `split` which of its roles to read.
    Without one, `holdout=dict(part="train" or "val", fraction, seed)` takes one side of a split.
    `skip_missing` leaves out samples that lack a readable file, which are otherwise a fault.
    `trained_on` has the absolute paths of images to leave out; densevit's checks fill it in for each run.
    """

    unit: str  # what Survey.amounts counts

    def __init__(
        self,
        metainfo: Mapping[str, Any] | None = None,
        source: Mapping[str, Any] | None = None,
        split: str = "train",
        holdout: Mapping[str, Any] | None = None,
        skip_missing: bool = False,
        trained_on: Collection[str] = (),
        **kwargs: Any,
    ) -> None:
        self.source, self.split = None if source is None else Source.of(source), split
        if self.source and split not in ROLES:
            raise unknown_name("split", split, ROLES)
        if self.source and (holdout or kwargs.get("ann_file")):
            raise UserError("A data set with a source takes no ann_file or holdout. Set them in the source.")
        self.root = os.path.abspath(kwargs.get("data_root") or ".")
        self.holdout = holdout
        self.profiles: dict[str, Profile] = {}  # by path, of the images that were inspected
        self.thumbnails: dict[str, bytes] = {}  # of the same, until the samples are loaded
        self.skip_missing, self.trained_on = skip_missing, frozenset(trained_on)
        self.has_own_classes = "classes" in (metainfo or {})
        meta = self._load_metainfo(
            metainfo if self.has_own_classes else {**self.benchmark(), **(metainfo or {})}
        )
        classes = meta["classes"]
        is_list = isinstance(classes, list | tuple)
        if not (is_list and classes and all(isinstance(name, str) for name in classes)):
            raise UserError(
                f"classes is {classes!r}; write a list of names, such as ['cat'] or ['cat', 'dog']."
            )
        self.classes = tuple(map(composed, classes))
        if repeated := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise UserError(f"classes lists {repeated[0]!r} more than once. Give each class its own name.")
        if len(meta.get("palette") or ()) < len(classes):
            meta["palette"] = make_palette(len(classes))
        meta.update(classes=self.classes, palette=list(meta["palette"][: len(classes)]))
        super().__init__(metainfo=meta, **kwargs)

    @staticmethod
    def benchmark() -> dict[str, Any]:
        """The classes and palette of the public data set that a config without classes stands for."""
        raise NotImplementedError

    @property
    def is_benchmark(self) -> bool:
        return not self.has_own_classes

    def is_left_out(self, path: str) -> bool:
        return bool(self.trained_on) and os.path.abspath(path) in self.trained_on

    def survey(self) -> Survey:
        """Reads and checks the split, from the cache where its files have not changed."""
        raise NotImplementedError

    @property
    def place(self) -> str:
        """Names the split in a message."""
        return f"The {self.split} split" if self.source else self.ann_file

    def pair(self) -> Pairing:
        """The samples of all the source's splits."""
        assert self.source
        return pair_source(self.root, self.source)

    def samples(self, survey: Survey) -> list[Sample]:
        """Those of the source that are in this split."""
        assert self.source
        if not os.path.isdir(self.root):
            raise UserError(f"{self.root} does not exist. Give the data's folder with --data-root.")
        pairing = self.pair()
        part = read_part(self.root, self.source, pairing, self.split)
        survey.findings.include(pairing.findings)
        survey.findings.include(part.findings)
        names = [*self.source.lists.values(), *(name for s in part.samples + part.left_out for name in s[:2])]
        for problem, item in part.missing:
            self.report_missing(survey.findings, problem, item)
            survey.unlabelled += problem == UNLABELLED
            names.append(item)
        start = os.path.join(self.root, "")
        survey.files.update(name if name.startswith("/") else start + name for name in set(names))
        if not part.samples and not part.left_out and self.source.images:
            survey.findings.fault(
                f"{self.root} has no {self.split} images {self.source.images[0]} with the labels "
                f"{self.source.labels[0]}. For data in another layout, write a config with `densevit init`."
            )
        return part.samples

    def inspect_images(
        self, folder: str, paths: list[str], findings: Findings
    ) -> list[Inspected | UserError]:
        facts = inspect_files("images", folder, paths, inspect_image)
        found = {
            path: Profile(*fact[3]) if fact[3] else PICTURE
            for path, fact in zip(paths, facts, strict=True)
            if not isinstance(fact, UserError)
        }
        self.profiles |= found
        if not self.source:
            self.thumbnails |= {p: fact[-1] for p, fact in zip(paths, facts, strict=True) if p in found}
        check_images(self.pipeline.transforms, found, findings)
        return facts

    def prepare_data(self, idx: int) -> Any:
        return self.pipeline(dict(self.get_data_info(idx), is_checked=True))

    def report_missing(self, findings: Findings, problem: str, item: object) -> None:
        if self.skip_missing:
            findings.note(f"{problem} are left out.", item)
        else:
            findings.fault(f"{problem}. {SKIPPABLE}", item)

    @cached_property
    def surveyed(self) -> Survey:
        """Kept until the samples are loaded."""
        return self.survey()

    def load_data_list(self) -> list[dict[str, Any]]:
        survey = self.surveyed
        del self.surveyed
        self.thumbnails.clear()
        survey.findings.raise_faults()
        return list(survey.samples)

    def _serialize_data(self) -> tuple[np.ndarray, np.ndarray]:
        """As mmengine's, whose full garbage collection frees nothing here and takes a third of a second."""
        rows = [np.frombuffer(pickle.dumps(sample), np.uint8) for sample in self.data_list]
        self.data_list.clear()
        return np.concatenate(rows), np.cumsum([len(row) for row in rows], dtype=np.int64)
