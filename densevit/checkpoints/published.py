"""The trained weights that a config stands for: ours by published.yaml, and the hosts' by their metafiles."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from densevit.console import table

_OPENMMLAB = "https://download.openmmlab.com/"


@dataclass(frozen=True)
class Published:
    source: str
    scores: dict[str, float]  # the publisher's, in per cent, by the titles in `Task.scores`
    data: str  # what they were measured on

    def beside(self, measured: Mapping[str, float]) -> str:
        rows = [[title, f"{ours:.2f}", str(self.scores.get(title, ""))] for title, ours in measured.items()]
        return table([["score", "measured here", f"published, on {self.data}"], *rows], numeric=True)


@cache
def shipped_weights() -> dict[str, Published]:
    """By the name of the shipped config."""
    listing = _read(Path(__file__).with_suffix(".yaml"))
    return {
        name: Published(entry["source"], entry.get("scores", {}), data)
        for data, entries in listing.items()
        for name, entry in entries.items()
    }


def metafile_weights(config: Path) -> Published | None:
    """For the file of an installed host's config."""
    metafiles = config.parent.glob("metafile.y*ml") if ".mim" in config.parts else ()
    for entry in (entry for file in metafiles for entry in _read(file).get("Models") or ()):
        if Path(entry.get("Config", "")).name == config.name and isinstance(entry.get("Weights"), str):
            results = entry.get("Results") or [{}]
            results = results if isinstance(results, list) else [results]
            data = results[0].get("Dataset")
            metrics = [each.get("Metrics") or {} for each in results if each.get("Dataset") == data]
            scores = {key: n for each in metrics for key, n in each.items() if isinstance(n, int | float)}
            return Published(entry["Weights"], scores, f"{data}, split not stated")
    return None


def address_of(source: str | os.PathLike[str]) -> str:
    """A shipped config's name becomes the address of its weights, unless a file has that name."""
    name = os.fspath(source)
    return shipped_weights()[name].source if name in shipped_weights() and not os.path.isfile(name) else name


def name_of(address: str) -> str | None:
    """The shipped config whose weights are at this address."""
    return next((name for name, weights in shipped_weights().items() if weights.source == address), None)


def is_published(address: str) -> bool:
    return address.startswith(_OPENMMLAB) or name_of(address) is not None


def _read(path: Path) -> dict[str, Any]:
    return yaml.safe_load(path.read_text(encoding="utf-8"))
