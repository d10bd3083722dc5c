"""Reads the lists of classes that come with masks."""

import csv
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from densevit.data.images import list_files
from densevit.data.masks import code_of, colour_code
from densevit.data.text import composed, read_lines
from densevit.errors import UserError

# In order of preference: CVAT, Roboflow, labelme, then what people write themselves.
_FILES = (
    *("labelmap.txt", "_classes.csv", "class_names.txt", "classes.txt", "labels.txt"),
    *("classes.csv", "class_dict.csv", "labels.csv"),
)
_NAME_COLUMNS = ("name", "class name", "class names", "label name", "class", "label", "category")
_VALUE_COLUMNS = ("pixel value", "value", "id", "class id", "index", "idx", "color", "colour")


class ClassList(NamedTuple):
    path: Path
    names: list[str]
    codes: list[int] | None  # each name's value in the masks, where the file gives it
    colours: bool = False  # whether those values are colours


def find_class_list(root: Path) -> ClassList | None:
    paths = [path for path in list_files(root, {".txt", ".csv"}) if path.name.lower() in _FILES]
    if not paths:
        return None
    first = min(paths, key=lambda path: (_FILES.index(path.name.lower()), len(path.parts)))
    found = read_class_list(first)
    for path in paths:
        if path != first and path.name == first.name and read_class_list(path)[1:] != found[1:]:
            raise UserError(
                f"{first} and {path} differ, so a value may not mean one class. Export the splits together."
            )
    return found


def read_class_list(path: Path) -> ClassList:
    """A name a line, perhaps after its value; CVAT's name:r,g,b lines; or a table with a header."""
    lines = [
        composed(line) for line in read_lines(path) if line.strip(",;\t ") and not re.match("#( |$)", line)
    ]
    try:
        found = _from_table(path, lines) if path.suffix.lower() == ".csv" else _from_lines(path, lines)
        if not found.names or not all(found.names):
            raise ValueError("a class has no name" if found.names else "it is empty")
        for kind, items in (("name", found.names), ("value", found.codes or [])):
            if repeated := [item for item, count in Counter(items).items() if count > 1]:
                raise ValueError(f"the {kind} {repeated[0]!r} is there twice")
    except (ValueError, csv.Error, UserError) as error:
        raise UserError(f"Could not read the classes in {path}: {str(error).rstrip('.')}.") from error
    return found


def _from_lines(path: Path, lines: list[str]) -> ClassList:
    lines = lines[1:] if lines[:1] == ["__ignore__"] else lines  # labelme's -1, which its masks store as 255
    if found := _matches(
        r"(.+?) *: *(\d+) *, *(\d+) *, *(\d+) *(:.*)?",
        lines,
        path.stem.lower() == "labelmap" and ":" in "".join(lines),
    ):
        codes = [colour_code(*map(int, match.group(2, 3, 4))) for match in found]
        return ClassList(path, [match[1] for match in found], codes, colours=True)
    if found := _matches(r"(\d+) *[\s,:;=] *(\S.*)", lines):
        return ClassList(path, [match[2] for match in found], [int(match[1]) for match in found])
    if len(lines) == 1 and "," in lines[0]:
        raise ValueError("it needs one name a line")
    return ClassList(path, lines, None)


def _matches(pattern: str, lines: list[str], expected: bool = False) -> list[re.Match[str]]:
    """Each line's match, if this is the file's form. It is if most lines have it, and then all must."""
    matches = [re.fullmatch(pattern, line) for line in lines]
    if not expected and matches.count(None) >= len(lines) / 2:
        return []
    if None in matches:
        raise ValueError(
            f"the line {lines[matches.index(None)]!r} does not give a name with its value or colour"
        )
    return [match for match in matches if match]


def _whole(cell: str) -> int:
    with suppress(ValueError):
        if float(cell).is_integer():
            return int(float(cell))
    raise ValueError(f"{cell!r} is not a whole number")


def _from_table(path: Path, lines: list[str]) -> ClassList:
    delimiter = max(",;\t", key="".join(lines[:1]).count)
    header, *rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)) or [[]]
    header = [" ".join(cell.lower().replace("_", " ").split()) for cell in header]

    def column(*titles: str) -> list[str] | None:
        index = next((header.index(title) for title in titles if title in header), None)
        if index is not None and any(len(row) <= index or any(row[len(header) :]) for row in rows):
            raise ValueError("a row does not have the columns of the first")
        return None if index is None else [row[index].strip() for row in rows]

    names = column(*_NAME_COLUMNS)
    red, green, blue, values = (
        column("r", "red"),
        column("g", "green"),
        column("b", "blue"),
        column(*_VALUE_COLUMNS),
    )
    if names and red and green and blue:
        codes = [colour_code(*map(_whole, colour)) for colour in zip(red, green, blue, strict=True)]
        return ClassList(path, names, codes, colours=True)
    if names and values:
        colours = values[0].startswith("#")
        return ClassList(
            path, names, [code_of(value if colours else _whole(value)) for value in values], colours
        )
    if names and len(header) == 1:
        return ClassList(path, names, None)
    raise ValueError("its first row must name the columns: name, and then value or r, g and b")
