"""The `source` of a data set, as a config states it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from densevit.errors import UserError, unknown_name

ROLES = ("train", "val", "test")
PICTURE_FORMATS = ("masks", "instances")
SET_FORMATS = ("coco", "via", "cvat", "table", "results")  # one file labels many images
FORMATS = (*PICTURE_FORMATS, "yolo", "text", "voc", "labelme", *SET_FORMATS, "folders")


@dataclass(frozen=True)
class Source:
    """Paths start in the data's root.

    Args:
        images: patterns, each of which goes with the one at its place in `labels`.
        splits: for each role, how the paths of its images or label files begin.
        lists: for a role, a file that names its images. It overrules `splits`.
        holdout: the share of the training images that validates instead.
        not_held_out: images that `holdout` leaves to training, each with those that are like it.
        keep_copies: leaves images that are in two splits in both, as published protocols do.
        backgrounds: an image without a label file has no objects. Otherwise it is missing its labels.
        names: YOLO's classes by their numbers, or the one class of instance masks.
        keypoints: YOLO's lines have points after their box.
        attribute: the attribute of VIA's regions, or the column of a table, that holds the class. For the
            format "text", the columns of a line: `class`, `_` for one to skip, and `x1,y1,x2,y2`,
            `x1,y1,w,h`, `cx,cy,w,h` or the four corners `x1` to `y4`.
        min_score: predictions below it are no labels.
    """

    format: str
    images: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    splits: dict[str, list[str]] = field(default_factory=lambda: dict(train=[""]))
    lists: dict[str, str] = field(default_factory=dict)
    holdout: float = 0
    not_held_out: list[str] = field(default_factory=list)
    keep_copies: bool = False
    backgrounds: bool = False
    names: list[str] = field(default_factory=list)
    keypoints: bool = False
    attribute: str = ""
    min_score: float = 0

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Source":
        known = [each.name for each in fields(cls)]
        if not isinstance(options, Mapping):
            raise UserError(f"source is {options!r}; write dict(format=..., images=..., labels=...).")
        for kind, names, choices in (
            ("key of source", options, known),
            ("format of source", [options.get("format")], FORMATS),
            ("split of source", [*options.get("splits", ()), *options.get("lists", ())], ROLES),
        ):
            if unknown := [name for name in names if name not in choices]:
                raise unknown_name(kind, unknown[0], choices)
        lists = ("images", "labels", "names", "not_held_out")
        values = {**options, **{key: _texts(options.get(key, ())) for key in lists}}
        if "splits" in options:
            values["splits"] = {role: _texts(starts) for role, starts in options["splits"].items()}
        source = cls(**values)
        if len(source.images) != len(source.labels) or not (source.images or source.format == "folders"):
            raise UserError("A source needs a pattern of labels for each pattern of images.")
        if not isinstance(source.holdout, int | float) or not 0 <= source.holdout < 1:
            raise UserError(f"The source's holdout is {source.holdout!r}; write a share, such as 0.2.")
        return source

    def options(self) -> dict[str, Any]:
        """As a config writes it."""
        usual = vars(Source(""))
        found = {key: value for key, value in vars(self).items() if value != usual[key]}
        return found | {key: found[key][0] for key in ("images", "labels") if len(found.get(key, ())) == 1}

    def without(self, role: str) -> "Source":
        splits = {other: starts for other, starts in self.splits.items() if other != role}
        return replace(self, splits=splits, lists={k: name for k, name in self.lists.items() if k != role})

    @property
    def roles(self) -> list[str]:
        present = {*self.splits, *self.lists, *(["val"] if self.holdout else [])}
        return [role for role in ROLES if role in present]


def _texts(value: Any) -> list[str]:
    return [*map(str, value)] if isinstance(value, list | tuple) else [str(value)]
