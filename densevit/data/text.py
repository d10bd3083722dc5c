"""Users' lists and names."""

import unicodedata
from pathlib import Path

from densevit.errors import UserError


def composed(name: str) -> str:
    """One spelling of accents, which macOS stores as characters of their own."""
    return unicodedata.normalize("NFC", name)


def read_lines(path: Path) -> list[str]:
    """Every line, stripped. Empty ones stay, so that a message can give a line's number."""
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
