"""Files that name the images of a split, or of every split."""

import csv
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from densevit.data.pairing import endings, normal
from densevit.data.sources.samples import Sample
from densevit.data.text import read_json, read_lines, read_yaml

ROLE_WORD = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:train(?:ing)?|val(?:idation|idate|id)?|eval(?:uation)?|dev|test(?:ing)?)"
)
_ROLES = dict(train="train", val="val", eval="val", dev="val", test="test")
_HEADER = re.compile(r"[-_ ]*((file|image|img|name|path|id|split)s?[-_ ]*)+", re.IGNORECASE)

Row = list[str]  # the whole line, then its cells


def role_in(name: str) -> str:
    """The role that a name's first such word would give."""
    word = found[0].lower() if (found := ROLE_WORD.search(name)) else ""
    return next((role for start, role in _ROLES.items() if word.startswith(start)), "")


def read_rows(path: Path) -> dict[str, list[Row]]:
    """By role, for a mapping from splits to names or a table with a column of splits. Otherwise under ""."""
    found: dict[str, list[Row]] = defaultdict(list)
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        content = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
        for key, names in content.items() if isinstance(content, dict) else ():
            if ROLE_WORD.fullmatch(str(key)) and isinstance(names, list):
                found[role_in(key)] += [[str(name)] for name in names if isinstance(name, str | int)]
        return found
    lines = [
        line[:4096]
        for line in read_lines(path)
        if line.strip(',;\t "') and not line.startswith(("#", "sep="))
    ]
    rows = [
        [line, *map(str.strip, next(csv.reader([re.sub("[;\t]", ",", line)]))), line.split()[0]]
        for line in lines
    ]
    for column in range(1, len(rows[-1]) - 1 if rows else 0):
        roles = [
            role_in(row[column]) if ROLE_WORD.fullmatch("".join(row[column : column + 1])) else ""
            for row in rows
        ]
        if len(set(roles) - {""}) > 1 and roles.count("") <= 1 + len(rows) / 4:
            for role, row in zip(roles, rows, strict=True):
                found[role or "other"].append(row)
            return found
    return {"": rows}


class ListReader:
    """A line is an image's name, path or number, with or without its suffix, perhaps among other cells."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.by_ending: dict[str, list[int]] = defaultdict(list)
        self.by_number: dict[int, list[int]] = defaultdict(list)
        for index, sample in enumerate(samples):
            stems = {path.rpartition(".")[0] for path in (sample.image, "" if sample.entry else sample.label)}
            for ending in {ending for stem in stems - {""} for ending in endings(stem)}:
                self.by_ending[ending].append(index)
            numbers = re.findall(r"\d{1,18}", sample.image.rpartition("/")[2].rpartition(".")[0])
            if len(numbers) == 1:
                self.by_number[int(numbers[0])].append(index)

    def find(self, rows: list[Row]) -> tuple[list[int], list[str]]:
        """The samples that the rows name, and the lines that name none."""
        found: list[int] = []
        unknown = []
        for row in rows:
            names = sorted(dict.fromkeys(filter(None, row)), key=str.isdecimal)  # a number may be the row's
            if named := next(filter(None, map(self._find, names)), None) or self._find_number(names):
                found += named
            elif found or not any(map(_HEADER.fullmatch, row)):
                unknown.append(row[0])
        return found, unknown

    def _find(self, name: str) -> list[int] | None:
        name = normal(name)
        ends = [*endings(re.sub(r"\.[A-Za-z]\w{1,3}$", "", name)), *endings(name)]
        return next(
            filter(None, map(self.by_ending.get, sorted(ends, key=lambda end: -end.count("/")))), None
        )

    def _find_number(self, names: list[str]) -> list[int]:
        found = self.by_number.get(int(names[0][:19]), []) if len(names) == 1 and names[0].isdecimal() else []
        return found if len(found) == 1 else []
