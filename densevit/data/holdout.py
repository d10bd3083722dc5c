"""A seeded split of data that came in one piece."""

import hashlib
from collections.abc import Mapping
from typing import Any

from densevit.errors import UserError


def is_held_out(name: str, fraction: float, seed: int) -> bool:
    """Depends on the name alone, so adding images never moves one from training to validation."""
    original = name.partition(".rf.")[0]  # Roboflow's augmented copies of one photo stay together
    digest = hashlib.sha256(f"{seed}/{original}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:8]) < fraction * 2**64


def is_in_part(name: str, holdout: Mapping[str, Any] | None) -> bool:
    if holdout is None:
        return True
    if set(holdout) != {"part", "fraction", "seed"} or holdout["part"] not in ("train", "val"):
        raise UserError(
            f"holdout is {dict(holdout)}; write dict(part='train' or 'val', fraction=0.2, seed=0)."
        )
    return is_held_out(name, holdout["fraction"], holdout["seed"]) == (holdout["part"] == "val")


def choose_holdout(names: list[str]) -> dict[str, Any]:
    """A fraction and seed that hold out a fifth of the images, or about 2,000 of a large set."""
    fraction = round(min(0.2, 2000 / len(names)), 4)

    def miss(seed: int) -> float:
        held = sum(is_held_out(name, fraction, seed) for name in names)
        return abs(held - fraction * len(names)) if 0 < held < len(names) else float("inf")

    seed = min(range(max(1, min(100, 100_000 // len(names)))), key=miss)
    if miss(seed) == float("inf"):
        raise UserError(
            f"{names[0]} is the only labelled photo. Training and validation need at least one each."
        )
    return dict(fraction=fraction, seed=seed)
