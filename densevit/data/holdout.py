"""A seeded split of data that came in one piece."""

import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any

from densevit.errors import UserError


def draw(name: str, seed: int = 0) -> float:
    """A number from 0 to 1 that depends on the name alone."""
    digest = hashlib.sha256(f"{seed}/{name}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:8]) / 2**64


def draw_evenly(name: str) -> float:
    """As `draw`, but names that count up get numbers that are evenly spread, even among a few.

    Each number in the name steps by the golden ratio or a relative of it: a Kronecker sequence.
    """
    parts = re.split(r"([0-9]{1,9})", name)
    steps = (int(number) * (n + math.hypot(n, 2)) / 2 for n, number in enumerate(parts[1::2], 1))
    return (draw("0".join(parts[::2])) + sum(steps)) % 1


def is_in_part(name: str, holdout: Mapping[str, Any] | None) -> bool:
    """For a data set without a source."""
    if holdout is None:
        return True
    if set(holdout) != {"part", "fraction", "seed"} or holdout["part"] not in ("train", "val"):
        raise UserError(
            f"holdout is {dict(holdout)}; write dict(part='train' or 'val', fraction=0.2, seed=0)."
        )
    original = name.partition(".rf.")[0]  # Roboflow's augmented copies of one photo stay together
    return (draw(original, holdout["seed"]) < holdout["fraction"]) == (holdout["part"] == "val")
