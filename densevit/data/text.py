"""Users' lists and names."""

import csv
import json
import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from densevit.errors import UserError

MAX_BYTES = 4 * 2**30
TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.IGNORECASE)  # how a spreadsheet's last row may begin


def composed(name: str) -> str:
    """One spelling of accents, which macOS stores as characters of their own."""
    return unicodedata.normalize("NFC", name)


def _within_limit(path: str | Path) -> Path:
    if os.path.getsize(path) > MAX_BYTES:
        raise UserError(f"{path} is above the limit of {MAX_BYTES >> 30} GiB. Split it into several files.")
    return Path(path)


def read_text(path: str | Path) -> str:
    try:
        return _within_limit(path).read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def read_lines(path: str | Path) -> list[str]:
    """Every line, stripped. Empty ones stay, so that a message can give a line's number."""
    return [line.strip() for line in read_text(path).split("\n")]


def read_table(lines: list[str], is_header: Callable[[str], Any]) -> tuple[list[str], list[dict[str, str]]]:
    """The titles, in lower case, and each row by them. A spreadsheet may have put lines above the header."""
    lines = [line for line in lines if line.strip(",;\t")]
    start = next((number for number, line in enumerate(lines[:20]) if is_header(line)), None)
    if start is None:
        return [], []
    header, *rows = csv.reader(
        lines[start:], delimiter=max(",;\t", key=lines[start].count), skipinitialspace=True
    )
    titles = [title.strip("# ").lower().replace(" ", "_") for title in header]
    if odd := next((row for row in rows if any(row[len(titles) :])), None):
        raise ValueError(f"the row {','.join(odd)[:200]!r} has more cells than the header")
    return titles, [dict(zip(titles, map(str.strip, row), strict=False)) for row in rows if row != header]


def read_yaml(path: str | Path) -> Any:
    """Every value stays text, so that a class may be called "no" or "007"."""
    try:
        return yaml.load(read_text(path).replace("\t", "  "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML ({' '.join(str(error).split())}). Mend it.") from error


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(_within_limit(path).read_bytes())
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it, or export it again.") from error
