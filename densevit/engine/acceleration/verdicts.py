"""What trials found, kept in the user's cache for each card and set of versions. This imports no torch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock

from densevit.cache import cache_folder


@dataclass(frozen=True)
class Verdict:
    """One way to do some work. Seconds are for one pass, or for a kernel's calls in one pass."""

    failure: str | None = None
    seconds: float = 0.0
    baseline_seconds: float = 0.0
    setup_seconds: float = 0.0  # compiling
    memory: int = 0  # bytes, beyond the weights
    operations: Sequence[str] = ()  # those called that have a kernel
    lasting: bool = True  # false if the cause may pass, as a shortage of memory does

    @property
    def saving(self) -> float:
        return self.baseline_seconds - self.seconds

    def __str__(self) -> str:
        return self.failure or f"agrees, and is {self.baseline_seconds / self.seconds:.1f} times as fast"


OUT_OF_MEMORY = Verdict("ran out of memory", lasting=False)


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """What holds for all processes."""
    if failed := [verdict for verdict in verdicts if verdict.failure]:
        return failed[0]
    return replace(
        min(verdicts, key=lambda verdict: verdict.saving),
        memory=max(verdict.memory for verdict in verdicts),
        operations=sorted({name for verdict in verdicts for name in verdict.operations}),
    )


def folder() -> Path:
    return cache_folder() / "trials"


@contextmanager
def kept_verdicts(card: Mapping[str, str], title: str, settings: str) -> Iterator[dict[str, Verdict]]:
    """The verdicts on one piece of work, by name. Those added are stored.

    Processes take turns, so one rank of a machine runs a trial and the others read its verdict.
    """
    path = folder() / f"{sha256(json.dumps([card, title, settings]).encode()).hexdigest()[:32]}.json"
    with ExitStack() as held:
        with suppress(OSError):  # without a cache, every run has its own trials
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock")))
        before = _read(path).get("verdicts", {})
        verdicts = dict(before)
        try:
            yield verdicts
        finally:
            if (lasting := {name: each for name, each in verdicts.items() if each.lasting}) != before:
                with suppress(OSError):
                    path.write_text(
                        json.dumps(dict(card=card, title=title, verdicts=lasting), default=asdict)
                    )


def describe_kept() -> Iterator[str]:
    """A heading for each piece of work that has been tried, and a line for each of its fast paths."""
    for record in filter(None, map(_read, sorted(folder().glob("*.json")))):
        card = record["card"]
        if tried := {name: each for name, each in record["verdicts"].items() if not name.startswith("eager")}:
            yield f"{card['name']}, torch {card['torch']}, Triton {card['triton']}: {record['title']}"
            yield from (f"    {name.partition(' with ')[0]}: {verdict}" for name, verdict in tried.items())


def _read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        return record | {"verdicts": {name: Verdict(**each) for name, each in record["verdicts"].items()}}
    except (OSError, ValueError, TypeError, KeyError):  # the trials are simply run again
        return {}
