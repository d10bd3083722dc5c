"""CSV files with a row for each box, as TensorFlow's tutorials, keras-retinanet and makesense.ai have."""

import re
from collections.abc import Iterable

from densevit.data.formats.common import UNNAMED, Labelled, box_of
from densevit.data.sources.source import Source
from densevit.data.text import TOTAL, read_lines, read_table

_FILE = r"(im(age|g))?(file)?(name|path)|file|im(age|g)(id|file)?|frame"
_WIDTH, _HEIGHT = "w|width", "h|height"
_CORNER = "xmin|minx|x1|left|xtl|(?<=box)x", "ymin|miny|y1|top|ytl|(?<=box)y"
# The titles of a box's four numbers. A bare x and y could be a corner or the centre.
_FORMS = dict(
    corners=(*_CORNER, "xmax|maxx|x2|right|xbr", "ymax|maxy|y2|bottom|ybr"),
    corner=(*_CORNER, _WIDTH, _HEIGHT),
    centre=("xcent(er|re)|cent(er|re)x|xc|cx", "ycent(er|re)|cent(er|re)y|yc|cy", _WIDTH, _HEIGHT),
)
_BARE_TITLES = ["filename", "xmin", "ymin", "xmax", "ymax", "class"]
_IMAGE_FIRST = re.compile(r'(?i)[^,;\t]+\.(jpe?g|png|bmp|tiff?|webp)"?([,;\t])')
_BARE_ROW = re.compile(rf'{_IMAGE_FIRST.pattern}( *"?-?\d+\.?\d*"?\2){{4}}[^\n]+')


def _titled(titles: Iterable[str], form: str) -> str | None:
    return next((title for title in titles if re.fullmatch(form, re.sub(r"[\W_]", "", title))), None)


def _columns(titles: list[str]) -> tuple[str, dict[str, str]] | None:
    """The form of the boxes, and the title of each column that is understood."""
    for form, sides in _FORMS.items():
        found = {f"side{n}": _titled(titles, f"(b?box)?({side})") for n, side in enumerate(sides)}
        found["file"] = _titled(titles, _FILE)
        if all(found.values()):
            rest = [title for title in titles if title not in found.values()]
            found |= {side: _titled(rest, f"(im(age|g))?{side}") for side in ("width", "height")}
            return form, {key: title for key, title in found.items() if title}
    return None


def _is_header(line: str) -> bool:
    return bool(_columns(re.split("[,;\t]", line.lower())))


def _with_header(lines: list[str]) -> list[str]:
    """keras-retinanet's tables have none."""
    head = [line[:4096] for line in lines[:20]]
    if any(map(_is_header, head)) or not (bare := next(filter(None, map(_BARE_ROW.match, head)), None)):
        return lines
    start = next(number for number, line in enumerate(head) if _IMAGE_FIRST.match(line))
    return [bare[2].join(_BARE_TITLES), *lines[start:]]


def is_box_table(head: str) -> bool:
    """From a file's start. A table with scores holds predictions."""
    lines = _with_header(head.strip().splitlines())[:20]
    return any(_is_header(line[:4096]) and not re.search("(?i)score|conf", line) for line in lines)


def _rows(path: str) -> tuple[str, dict[str, str], list[dict[str, str]]]:
    titles, rows = read_table(_with_header([line for line in read_lines(path) if line]), _is_header)
    if not (columns := _columns(titles)):
        raise ValueError("no row names the columns filename, xmin, ymin, xmax and ymax")
    if rows and TOTAL.fullmatch(next(filter(None, rows[-1].values()), "")):
        rows.pop()
    return *columns, rows


def other_columns(path: str) -> list[dict[str, str]]:
    """For each box, the cells that could hold its class."""
    _, columns, rows = _rows(path)
    return [
        {title: cell for title, cell in row.items() if title and title not in columns.values()}
        for row in rows
        if row.get(columns["side0"])
    ]


def read_boxes(path: str, source: Source) -> dict[str, Labelled]:
    """A row without numbers stands for an image without objects."""
    form, columns, rows = _rows(path)
    images: dict[str, Labelled] = {}
    for row in rows:
        cells = {key: row.get(title, "") for key, title in columns.items()}
        try:
            if not cells["file"]:
                raise ValueError("it names no image")
            width, height = (int(_number(cells.get(side) or "0")) for side in ("width", "height"))
            objects = images.setdefault(cells["file"], Labelled([], (width, height))).objects
            if any(sides := [cells[f"side{n}"] for n in range(4)]):
                name = row.get(source.attribute, "").strip() if source.attribute else UNNAMED
                if not name:
                    raise ValueError(f"it has no {source.attribute!r}")
                objects.append(box_of(name, form, *map(_number, sides)))
        except ValueError as error:
            raise ValueError(f"the row {','.join(row.values())[:200]!r}: {error}") from error
    boxes = [found for labelled in images.values() for found in labelled.objects]
    if sum(found["backwards"] for found in boxes) > max(1, len(boxes) / 10):
        raise ValueError("many boxes end before they begin, so its columns are not what their titles say")
    return images


def _number(cell: str) -> float:
    """A comma is a decimal mark, unless it could also set off thousands."""
    return float(cell if re.fullmatch(r"[1-9]\d?,\d{3}", cell) else cell.replace(",", "."))
