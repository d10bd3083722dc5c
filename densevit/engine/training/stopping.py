"""Turns SIGTERM and Ctrl-C into a request that the loop answers between steps."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopRequest:
    """`number` is the signal that asked, or 0."""

    def __init__(self) -> None:
        self.number = 0
        self._immediate = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # no other may handle signals
        previous = {number: signal.signal(number, self._receive) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def immediate(self) -> Iterator[None]:
        """For long work that begins with everything saved."""
        self._immediate = True
        if self.number:
            raise SystemExit(128 + self.number)
        yield
        self._immediate = False

    def _receive(self, number: int, frame: Any) -> None:
        if self._immediate or number == self.number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise SystemExit(128 + number)
        if number == signal.SIGINT:  # print is not safe inside a handler
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
        self.number = number
