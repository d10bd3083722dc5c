"""What densevit tells its user: messages, tables and progress.

All of it is plain lines to mmengine's current logger, so a terminal, a notebook and a log file read alike.
"""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from io import StringIO
from typing import Any

from mmengine.logging import MMLogger
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from tqdm import tqdm

SECONDS_BETWEEN_LINES = 5

_is_quiet = ContextVar("is_quiet", default=False)


def say(message: str) -> None:
    if _is_quiet.get():
        log_to_file(message)
    else:
        MMLogger.get_current_instance().info(message)


def warn(message: str) -> None:
    MMLogger.get_current_instance().warning(f"Warning: {message}")


def log_to_file(message: str, level: int = logging.INFO) -> None:
    logger = MMLogger.get_current_instance()
    record = logger.makeRecord(logger.name, level, "", 0, message, (), None)
    for handler in logger.handlers[1:]:  # the first is the console
        handler.handle(record)


@contextmanager
def quiet() -> Iterator[None]:
    """Keeps this thread's messages and progress off the console. Warnings still show."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def printable(text: str) -> str:
    """The text with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def table(rows: Sequence[Sequence[str]], numeric: bool = False) -> str:
    """Markdown whose columns line up. The first row is the heading; `numeric` aligns figures right."""
    escapes = str.maketrans({"|": r"\|", "<": r"\<"})
    heading, *body = ([Text(printable(cell).translate(escapes)) for cell in row] for row in rows)
    columns = (Column(name, justify="right" if numeric and n else "left") for n, name in enumerate(heading))
    grid = Table(*columns, box=box.MARKDOWN)
    for row in body:
        grid.add_row(*row)
    page = StringIO()
    Console(file=page, width=10**6, color_system=None, force_jupyter=False, legacy_windows=False).print(grid)
    return page.getvalue().strip()


class Progress(tqdm):
    """Iterate over it, or call `update`. Work that turns out to be long gets a line every `seconds`."""

    monitor_interval = 0  # no thread that redraws

    def __init__(
        self, items: Iterable[Any] | None, name: str, seconds: float | None = None, **options: Any
    ) -> None:
        seconds = SECONDS_BETWEEN_LINES if seconds is None else seconds
        timing = dict(delay=seconds, mininterval=seconds, miniters=1, smoothing=0)
        super().__init__(items, name, leave=False, file=StringIO(), **timing, **options)

    def advance(self, show: bool) -> None:
        """One more is done. If `show`, it gets a line however recent the last is."""
        if not self.update() and show:
            self.refresh()
            self.last_print_t = time.time()

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n > self.initial:  # tqdm clears its line with an empty message
            each = self.format_dict["elapsed"] / (self.n - self.initial)
            count = f"{self.n}/{self.total}" if self.total else self.n
            left = self.total and f"{self.format_interval(each * (self.total - self.n))} left"
            pace = f"{each:.2f} s each" if each >= 0.01 else f"{1000 * each:.1f} ms each"
            say("  ".join(filter(None, [f"{self.desc} {count}", self.postfix, pace, left])))


Progress.set_lock(threading.RLock())  # tqdm's own would fix multiprocessing's start method
