"""The base of data sets that check their files before they give a sample."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmengine.dataset import BaseDataset

from densevit.data.cache import inspect_files
from densevit.data.findings import Findings
from densevit.data.image_checks import check_images
from densevit.data.image_kind import PICTURE, Profile
from densevit.data.images import Inspected, inspect_image
from densevit.data.palette import make_palette
from densevit.data.text import composed
from densevit.errors import UserError

INIT = "`densevit init CONFIG --data-root DIR --out FILE` sets this from the data."
SKIPPABLE = "Mend them, or set skip_missing=True on the data set."


@dataclass
class Survey:
    """One pass over a split. Both counters are by label; `amounts` counts objects or pixels."""

    samples: list[dict[str, Any]] = field(default_factory=list)
    amounts: Counter[int] = field(default_factory=Counter)
    images: Counter[int] = field(default_factory=Counter)
    boxed: int = 0  # objects that came without a mask
    encoded: int = 0  # objects with an RLE mask, crowds aside
    most_objects: int = 0  # in one image
    most_mask_pixels: int = 0  # objects times pixels, in one image
    findings: Findings = field(default_factory=Findings)


class CheckedDataset(BaseDataset):
    """Refuses data with faults, in any Runner. With `lazy_init` it touches no file.

    `holdout=dict(part="train" or "val", fraction, seed)` takes one side of a seeded split. `skip_missing`
    leaves out samples that lack a readable file, which are otherwise a fault.
    """

    unit: str  # what Survey.amounts counts

    def __init__(
        self,
        metainfo: Mapping[str, Any] | None = None,
        holdout: Mapping[str, Any] | None = None,
        skip_missing: bool = False,
        **kwargs: Any,
    ) -> None:
        self.holdout = holdout
        self.profiles: dict[str, Profile] = {}  # by path, of the images that were inspected
        self.skip_missing = skip_missing
        self.has_own_classes = "classes" in (metainfo or {})
        meta = self._load_metainfo(
            metainfo if self.has_own_classes else {**self.benchmark(), **(metainfo or {})}
        )
        classes = meta["classes"]
        if (
            not isinstance(classes, list | tuple)
            or not classes
            or not all(isinstance(n, str) for n in classes)
        ):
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

    def survey(self) -> Survey:
        """Reads and checks the split, from the cache where its files have not changed."""
        raise NotImplementedError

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
        check_images(self.pipeline.transforms, found, findings)
        return facts

    def prepare_data(self, idx: int) -> Any:
        return self.pipeline(dict(self.get_data_info(idx), is_checked=True))

    def report_missing(self, findings: Findings, problem: str, item: object) -> None:
        if self.skip_missing:
            findings.note(f"{problem} are left out.", item)
        else:
            findings.fault(f"{problem}. {SKIPPABLE}", item)

    def load_data_list(self) -> list[dict[str, Any]]:
        survey = self.survey()
        survey.findings.raise_faults()
        return survey.samples
