"""A seeded split of data that came in one piece."""

import hashlib
from collections.abc import Mapping
from typing import Any

from densevit.errors import UserError


def draw(name: str, seed: int = 0) -> float:
    """A number from 0 to 1 that depends on the name alone."""
    digest = hashlib.sha256(f"{seed}/{name}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:8]) / 2**64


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
