"""Reads the lists of classes that come with labels."""

import csv
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from densevit.data.masks import code_of, colour_code
from densevit.data.sources.patterns import files_in
from densevit.data.text import TOTAL, composed, read_json, read_lines
from densevit.errors import UserError

# In order of preference: CVAT, Roboflow, labelme, then what people write themselves, then `densevit predict`.
_FILES = (
    *(
        r"labelmap\.txt",
        r"_classes\.csv",
        r"class_names\.txt",
        r"_?classes\.txt",
        r"labels\.txt",
        r"classes\.csv",
    ),
    r"(\w+[-_])?(class(es)?|labels?|categories)[-_ ]?(dict(_seg)?|names?|list|map|colou?rs?|ids?)\.(txt|csv)",
    r"predefined_classes\.txt",
    *(r"labels\.csv", r"(codes|names|class|categories)\.(txt|csv)", r".*\.(names|labels)", r"classes\.json"),
)
_NAME_COLUMNS = ("name", "class name", "class names", "label name", "class", "label", "category")
_NAME_COLUMNS += ("names", "classes", "labels", "category name", "categories")  # type: ignore[assignment]
_VALUE_COLUMNS = ("pixel value", "value", "id", "class id", "label id", "index", "idx", "color", "colour")
_RGB = r"[(\[]?(?P<r>\d+)[,\s]+(?P<g>\d+)[,\s]+(?P<b>\d+)[)\]]?"
_LINE_FORMS = (
    rf"(?P<name>.+?) *[\s,:;=] *{_RGB} *(:.*)?",
    rf"(\d+[\s,:;=]+)?{_RGB}[\s,:;=]+(?P<name>\D.*)",
    rf"{_RGB}[\s,:;=]+(?P<name>\S.*)",
    r"(?P<value>\d+) *[\s,:;=] *(?P<name>\S.*)",
    r"(?P<name>.*[^\s,:;=]) *[\s,:;=] *(?P<value>\d+)",
)
BACKGROUND = {"background", "bg", "backgroud", "back ground"}
UNLABELLED = {"void", "ignore", "ignored", "unlabelled", "unlabeled", "unannotated"}


class ClassList(NamedTuple):
    path: Path
    names: list[str]
    codes: list[int] | None  # each name's value in the masks, where the file gives it
    colours: bool = False  # whether those values are colours

    @property
    def doubtful(self) -> bool:
        """Whether the first name may be a header."""
        return not self.codes and _title(self.names[0]) in _NAME_COLUMNS

    def refuse_header(self) -> NoReturn:
        raise UserError(
            f"The first line of {self.path}, {self.names[0]!r}, could be a header or a class. Remove it, or "
            "begin each line with its value, such as `0 road`."
        )


def nearest_to(paths: list[str], labels: list[str]) -> list[str]:
    """Those that share the most folders with some label file. Of those, ones off the way to it come last."""
    folders = {tuple(label.split("/")[:-1]) for label in labels}
    starts = {folder[:depth] for folder in folders for depth in range(len(folder) + 1)}

    def nearness(path: str) -> tuple[int, bool]:
        own = tuple(path.split("/")[:-1])
        return max(depth for depth in range(len(own) + 1) if own[:depth] in starts), own in starts

    best = max(map(nearness, paths), default=None)
    return [path for path in paths if nearness(path) == best]


def class_list_rank(path: str) -> int | None:
    name = os.path.basename(path).lower()
    if not name.endswith((".txt", ".csv", ".names", ".labels", ".json")):
        return None
    if path.split("/")[-2:] == ["data", "predefined_classes.txt"]:  # labelImg comes with an example there
        return None
    return next((rank for rank, form in enumerate(_FILES) if re.fullmatch(form, name)), None)


def is_background(name: str) -> bool:
    """Whether a class of this name is only what the others leave."""
    return name.strip("_").lower() in BACKGROUND | UNLABELLED


def find_class_list(root: Path, labels: list[str]) -> ClassList | None:
    """The one nearest to the label files, which may lie outside the root."""
    files = files_in(str(root))
    if labels[0].startswith(("../", "/")):
        folders = [os.path.dirname(labels[0]), os.path.dirname(os.path.dirname(labels[0]))]
        files = files + [
            f"{folder}/{name}" for folder in folders for name in sorted(os.listdir(root / folder))
        ]
    own = set(labels)
    paths = [
        path
        for path in files
        if path not in own and class_list_rank(path) is not None and _is_list(root / path)
    ]
    if not (paths := nearest_to(paths, labels)):
        return None
    first = root / min(paths, key=lambda path: (class_list_rank(path), path.count("/")))
    found = read_class_list(first)
    for path in (root / path for path in paths):
        if path != first and path.name == first.name and read_class_list(path)[1:] != found[1:]:
            raise UserError(
                f"{first} and {path} differ, so a value may not mean one class. Export the splits together."
            )
    return found


def _is_list(path: Path) -> bool:
    """Other tools' JSON, and tables of each image's labels, go by the same names."""
    if path.suffix == ".json":
        with suppress(UserError, TypeError, KeyError, IndexError):
            return {"label", "name", "colour"} <= set(read_json(path)[0])
        return False
    return len(re.findall(rb"(?i)\.(jpe?g|png|tiff?|bmp)\b", path.read_bytes()[:4096])) < 2


def read_class_list(path: Path) -> ClassList:
    """A name a line, perhaps with its value or colour; a table with a header; or a prediction's classes."""
    if path.suffix == ".json":
        entries = read_json(path)
        return ClassList(path, [entry["name"] for entry in entries], [entry["label"] for entry in entries])
    lines = [
        composed(line) for line in read_lines(path) if line.strip(',;\t "') and not re.match("#( |$)", line)
    ]
    try:
        found = _from_table(path, lines) or _from_lines(path, lines)
        if not found.names or not all(found.names):
            raise ValueError("a class has no name" if found.names else "it is empty")
        for kind, items in (("name", found.names), ("value", found.codes or [])):
            if repeated := [item for item, count in Counter(items).items() if count > 1]:
                raise ValueError(f"the {kind} {repeated[0]!r} is there twice")
    except (ValueError, csv.Error, UserError) as error:
        raise UserError(f"Could not read the classes in {path}: {str(error).rstrip('.')}.") from error
    return found


def _title(cell: str) -> str:
    return " ".join(cell.lower().replace("_", " ").strip(":#").split())


def _from_lines(path: Path, lines: list[str]) -> ClassList:
    lines = lines[1:] if lines[:1] == ["__ignore__"] else lines  # labelme's -1, which its masks store as 255
    is_cvat = path.stem.lower() == "labelmap" and ":" in "".join(lines)
    if len(lines) > 1 and set(_title(lines[0]).split()) <= {
        *" ".join(_NAME_COLUMNS + _VALUE_COLUMNS).split(),
        *"rgb",
    }:
        is_numbered = all(any(re.fullmatch(form, line) for form in _LINE_FORMS) for line in lines[1:])
        if is_numbered or _title(lines[1]) in BACKGROUND or _title(lines[0]).endswith(("s", " name")):
            lines = lines[1:]
    for form in _LINE_FORMS:
        matches = [re.fullmatch(form, line) for line in lines]
        names = [match["name"].strip('"') for match in matches if match]
        if form is _LINE_FORMS[-1] and len(set(names)) < max(2, len(names)):
            break  # the numbers are part of the names, as in "type 1" and "type 2"
        if len(names) <= len(lines) / 2 and not is_cvat:
            continue
        if None in matches:
            line = lines[matches.index(None)]
            raise ValueError(f"the line {line!r} does not give a name with its value or colour")
        if "<r>" in form:
            colours = [colour_code(*map(int, match.group(*"rgb"))) for match in matches if match]
            return ClassList(path, names, colours, colours=True)
        return ClassList(path, names, [int(match["value"]) for match in matches if match])
    if path.suffix.lower() == ".csv" and any(re.search("[,;\t]", line) for line in lines):
        raise ValueError("a row must name the columns: name, and then value or r, g and b")
    if len(lines) == 1 and "," in lines[0]:
        raise ValueError("it needs one name a line")
    return ClassList(path, lines, None)


def _whole(cell: str) -> int:
    with suppress(ValueError):
        if float(cell).is_integer():
            return int(float(cell))
    raise ValueError(f"{cell!r} is not a whole number")


def _from_table(path: Path, lines: list[str]) -> ClassList | None:
    """The header is the first row that names the columns. A spreadsheet may have put a title above it."""
    tables = []
    for start, line in enumerate(lines[:20]):
        delimiter = max(",;\t|", key=line.count)
        header = [*map(_title, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))]
        known = sum(
            cell in (*_NAME_COLUMNS, *_VALUE_COLUMNS, *"rgb", "red", "green", "blue") for cell in header
        )
        if set(header) & set(_NAME_COLUMNS) and (known > 1 or path.suffix.lower() == ".csv"):
            tables.append((known, -start, delimiter, header))
    if not tables:
        return None
    _, start, delimiter, header = max(tables)
    if all(re.fullmatch(_LINE_FORMS[1], line) for line in lines[1 - start :]) and header[-1] in ("b", "blue"):
        return _from_lines(path, lines[1 - start :])  # the header leaves out the names, which come last
    rows = [
        [cell.strip() for cell in row]
        for row in csv.reader(lines[1 - start :], delimiter=delimiter, skipinitialspace=True)
    ]
    rows = [row for row in rows if [*map(_title, row)] != header]
    if rows and TOTAL.fullmatch(next(filter(None, rows[-1]), "")):
        rows.pop()

    def column(*titles: str) -> list[str] | None:
        index = next((header.index(title) for title in titles if title in header), None)
        if index is not None and (
            odd := [row for row in rows if len(row) <= index or any(row[len(header) :])]
        ):
            raise ValueError(f"the row {delimiter.join(odd[0])!r} does not have the columns of the header")
        return None if index is None else [row[index] for row in rows]

    names, values = column(*_NAME_COLUMNS) or [], column(*_VALUE_COLUMNS)
    red, green, blue = column("r", "red"), column("g", "green"), column("b", "blue")
    if red and green and blue:
        codes = [colour_code(*map(_whole, colour)) for colour in zip(red, green, blue, strict=True)]
        return ClassList(path, names, codes, colours=True)
    if values:
        colours = values[0].startswith("#")
        return ClassList(
            path, names, [code_of(value if colours else _whole(value)) for value in values], colours
        )
    if len([*filter(None, header)]) > 1:
        raise ValueError("a row must name the columns: name, and then value or r, g and b")
    return ClassList(path, names, None)
