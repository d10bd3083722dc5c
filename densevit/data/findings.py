"""What a check found: faults, which stop a run, and notes on what was mended or left out."""

from dataclasses import dataclass, field

from densevit.console import printable
from densevit.errors import UserError


def listing(items: list[str], limit: int | None = 5, separator: str = ", ") -> str:
    rest = 0 if limit is None else len(items) - limit
    return separator.join(items[:limit] + ([f"and {rest:,} more"] if rest > 0 else []))


@dataclass
class Findings:
    """Each kind of problem, as a sentence, with the files or ids that have it."""

    faults: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)

    def fault(self, problem: str, *items: object) -> None:
        self.faults.setdefault(problem, []).extend(map(str, items))

    def note(self, problem: str, *items: object) -> None:
        self.notes.setdefault(problem, []).extend(map(str, items))

    def include(self, other: "Findings", source: str = "") -> None:
        """Adds the findings about `source`. Splits that share a file report its problems once."""
        for ours, theirs in ((self.faults, other.faults), (self.notes, other.notes)):
            for problem, items in theirs.items():
                known = ours.setdefault(f"{source}: {problem}" if source else problem, [])
                if known[len(known) - len(items) :] != items:
                    known += items

    def raise_faults(self) -> None:
        if self.faults:
            raise UserError("\n".join(describe(self.faults)))


def describe(problems: dict[str, list[str]], limit: int | None = 5) -> list[str]:
    """One paragraph for each problem, with its count and its first `limit` items."""
    paragraphs = []
    for problem, items in problems.items():
        items = [printable(item) for item in items]
        separator = ", " if max(map(len, items), default=0) < 24 else "\n    "
        paragraphs.append(
            f"{problem} ({len(items):,})\n    {listing(items, limit, separator)}" if items else problem
        )
    return paragraphs
