"""mmengine has one current logger and one default scope for all threads, so threads take turns."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TURN = threading.RLock()


@contextmanager
def in_turn() -> Iterator[None]:
    with _TURN:
        yield
