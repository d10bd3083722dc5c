"""A text file for each image with a line for each object, in pixels, as KITTI, DOTA and VisDrone have."""

import re

from densevit.data.formats.common import UNNAMED, Labelled, Object, Size, box_of, outlined
from densevit.data.sources.source import Source
from densevit.data.text import read_lines
from densevit.errors import UserError

BOXES = dict(corners="x1,y1,x2,y2", corner="x1,y1,w,h", centre="cx,cy,w,h")
QUADRILATERAL = "x1,y1,x2,y2,x3,y3,x4,y4"
NUMBER = re.compile(r"-?\d+\.?\d*")
_REGION = "DontCare"  # KITTI's, where nothing was labelled


def read_fields(path: str) -> list[list[str]]:
    """Words that begin a line are one name. A line of under four numbers is a header or a count."""
    rows = []
    for line in read_lines(path):
        fields = re.findall(r"[^\s,;()]+", line)
        numbers = [n for n, field in enumerate(fields) if NUMBER.fullmatch(field)]
        if len(numbers) >= 4:
            rows.append([" ".join(fields[: numbers[0]]), *fields[numbers[0] :]] if numbers[0] else fields)
        elif rows and fields:
            raise ValueError(f"the line {line[:200]!r} has under four numbers")
    return rows


def form_of(columns: str) -> str:
    forms = dict(BOXES, quadrilateral=QUADRILATERAL)
    named = sorted(name for name in columns.split(",") if name not in ("_", "class"))
    if form := next((form for form, names in forms.items() if sorted(names.split(",")) == named), None):
        return form
    raise UserError(
        f"The columns {columns!r} do not give a box. Name {' or '.join(forms.values())} in the order of a "
        "line, with class for the class and _ for any other, as in text:class,x1,y1,x2,y2."
    )


def object_of(fields: list[str], columns: str) -> Object:
    names, form = columns.split(","), form_of(columns)
    if len(fields) < len(names):
        raise ValueError(f"the line {' '.join(fields)[:200]!r} lacks some of {columns}")
    cells = dict(zip(names, fields, strict=False))
    name = cells.get("class", UNNAMED)
    numbers = [float(cells[key]) for key in BOXES.get(form, QUADRILATERAL).split(",")]
    return box_of(name, form, *numbers) if form in BOXES else outlined(name, [numbers])


def read_text_boxes(path: str, size: Size, source: Source) -> Labelled:
    return Labelled(
        [object_of(row, source.attribute) for row in read_fields(path) if row[0] != _REGION], size
    )
