"""Files that name the images of a split."""

import csv
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from densevit.data.pairing import endings, normal
from densevit.data.sources.samples import Sample
from densevit.data.text import read_lines

_HEADER = re.compile(r"[-_ ]*((file|image|img|name|path|id)s?[-_ ]*)+", re.IGNORECASE)


class ListReader:
    """A line is an image's name or path, with or without its suffix, and may have other cells beside it."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.by_ending: dict[str, list[int]] = defaultdict(list)
        for index, sample in enumerate(samples):
            stems = {path.rpartition(".")[0] for path in (sample.image, "" if sample.entry else sample.label)}
            for ending in {ending for stem in stems - {""} for ending in endings(stem)}:
                self.by_ending[ending].append(index)

    def read(self, path: Path) -> tuple[list[int], list[str]]:
        """The samples that the lines name, and the lines that name none."""
        found: list[int] = []
        unknown = []
        for line in read_lines(path):
            cells = [cell.strip() for cell in next(csv.reader([re.sub("[;\t]", ",", line[:4096])]), [])]
            if not any(cells) or line.startswith(("#", "sep=")):
                continue
            names = [line, *(cell for cell in cells if not cell.isdecimal()), *cells, line.split()[0]]
            if named := next(filter(None, map(self._find, names)), None):
                found += named
            elif found or not any(map(_HEADER.fullmatch, cells)):
                unknown.append(line)
        return found, unknown

    def _find(self, name: str) -> list[int] | None:
        name = normal(name)
        ends = [*endings(re.sub(r"\.[A-Za-z]\w{1,3}$", "", name)), *endings(name)]
        return next(
            filter(None, map(self.by_ending.get, sorted(ends, key=lambda end: -end.count("/")))), None
        )
