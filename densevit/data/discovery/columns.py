"""Works out which attribute or column of a label file holds the class, and which the box."""

import os
import re
from contextlib import suppress

from densevit.data.discovery.content import class_attributes
from densevit.data.discovery.questions import Question
from densevit.data.discovery.roles import spread
from densevit.data.formats import UNREADABLE
from densevit.data.formats.common import Size
from densevit.data.formats.text import BOXES, NUMBER, QUADRILATERAL, object_of, read_fields
from densevit.data.images import inspect_image
from densevit.data.sources.patterns import Pattern
from densevit.data.sources.samples import pair_source
from densevit.data.sources.source import Source
from densevit.errors import UserError

# KITTI's and DOTA's, by their number of fields and the place of their one word.
_KNOWN_LINES: dict[tuple[int, ...], str] = {
    (15, 0): "class,_,_,_,x1,y1,x2,y2",
    (10, 8): f"{QUADRILATERAL},class",
}
_MOST_CLASSES = 2000
_CLASS_ATTRIBUTE = re.compile(
    r"(object|region)?[-_ ]?(class|label|name|type|category)(e?s|[-_ ]?(id|name))?", re.IGNORECASE
)


def class_attribute(root: str, source: Source) -> str:
    files = [os.path.join(root, name) for pattern in source.labels for name in Pattern(pattern).find(root)]
    values = class_attributes(files, source.format)
    likely = [*filter(_CLASS_ATTRIBUTE.fullmatch, values)]
    if named := [key for key in likely if f"{key.removesuffix('_name')}_id" in likely]:
        likely = [key for key in named if not key.endswith("_id")]
    if source.format == "table":  # its other columns may be anything
        values = {k: own for k, own in values.items() if k in likely or 1 < len(set(own)) <= _MOST_CLASSES}
    distinct = [*{tuple(values[key]): key for key in likely or values}.values()]
    if not distinct:
        return ""
    is_patchy = values[distinct[0]].count("") > len(values[distinct[0]]) / 4
    if len(distinct) == 1 and (likely or source.format == "via") and not is_patchy:
        return distinct[0]
    options = [
        (
            f"The class is {key!r}"
            + f", and {own.count(''):,} objects without one are left out" * ("" in own)
            + ":",
            dict(format=f"{source.format}:{key}"),
        )
        for key, own in values.items()
    ]
    options.append(("All objects are of one class:", dict(format=f"{source.format}:")))
    raise Question("It is unclear what holds the objects' classes.", options)


def text_columns(root: str, source: Source) -> str:
    """Only KITTI's and DOTA's lines can be known by their shape. For others, orders that fit are offered."""
    samples = [sample for sample in pair_source(root, source).samples if sample.label]
    rows: list[tuple[list[str], Size]] = []
    for sample in spread(samples, 30):
        with suppress(*UNREADABLE):
            size = inspect_image(os.path.join(root, sample.image))[:2]
            rows += [(fields, size) for fields in spread(read_fields(os.path.join(root, sample.label)), 30)]
    if not rows:
        return BOXES["corners"]  # the checks then say what is wrong
    first = min((fields for fields, _ in rows), key=len)
    words = [n for n, field in enumerate(first) if not NUMBER.fullmatch(field)]
    known = _KNOWN_LINES.get((len(first), *words))
    if known and _fits(known, rows):
        return known
    orders = []
    for start, shape in ((start, shape) for start in (0, 1) for shape in (QUADRILATERAL, *BOXES.values())):
        names = ["_"] * start + shape.split(",")
        names += ["_"] * (min(len(first), 10) - len(names))
        spare = [n for n, name in enumerate(names) if name == "_"]
        orders += [",".join([*names[:n], "class", *names[n + 1 :]]) for n in spare if n in words or not words]
        orders += [] if len(spare) == 1 else [",".join(names)]
    options = [
        (f"A line begins with {order}:", dict(format=f"text:{order}"))
        for order in (re.sub("(,_)+$", "", order) for order in orders)
        if _fits(order, rows)
    ]
    problem = (
        f"Files such as {samples[0].label} do not say what their numbers are: {' '.join(first)[:200]!r}. Any "
        "order can be stated, with _ for a number to skip, as in --format text:_,y1,x1,y2,x2,class."
    )
    raise Question(problem, options) if options else UserError(problem)


def _fits(columns: str, rows: list[tuple[list[str], Size]]) -> bool:
    """Whether nearly all boxes would lie in their images, and the classes would be few."""
    names, sound = set(), 0
    for fields, (width, height) in rows:
        with suppress(ValueError):
            found = object_of(fields, columns)
            x, y, across, down = found["bbox"]
            names.add(found["name"])
            is_inside = (
                min(x / width, y / height) > -0.05 and max((x + across) / width, (y + down) / height) < 1.05
            )
            sound += is_inside and not found.get("backwards")
    return sound > 0.95 * len(rows) and (
        len(names) <= max(10, len(rows) / 2) or not all(map(NUMBER.fullmatch, names))
    )
