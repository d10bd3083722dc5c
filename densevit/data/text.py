"""Users' lists and names."""

import json
import os
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from densevit.errors import UserError

MAX_BYTES = 4 * 2**30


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
