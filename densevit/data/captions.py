"""Users' names in figures."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from densevit.console import printable


def caption(name: str, width: int = 28) -> str:
    """One short line. Draw it with parse_math=False, or matplotlib reads $...$ as a formula."""
    name = printable(name)
    return name if len(name) <= width else f"{name[: width - 1]}…"


def ink_on(colour: Sequence[int]) -> str:
    """Whichever of black and white can be read on an RGB colour."""
    return "black" if 0.299 * colour[0] + 0.587 * colour[1] + 0.114 * colour[2] > 130 else "white"


def save_figure(figure: Any, target: Path | BinaryIO, dpi: int) -> None:
    """Without matplotlib's warning for each letter that its font lacks. An open file gets a PNG."""
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", message="Glyph .* missing from|Matplotlib currently does not support"
        )
        figure.savefig(target, dpi=dpi, format=None if isinstance(target, Path) else "png")
