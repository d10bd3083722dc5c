"""Progress for loops that may turn out to be long."""

from collections.abc import Collection, Iterator
from typing import TypeVar

from densevit.engine.progress import Pace

SECONDS_BETWEEN_LINES = 5

Item = TypeVar("Item")


def paced(items: Collection[Item], unit: str) -> Iterator[Item]:
    """The items, with a line now and then that gives the time left."""
    pace = Pace(0, len(items))
    for item in items:
        yield item
        pace.advance()
        if pace.is_silent_for(SECONDS_BETWEEN_LINES):
            pace.say(unit)
