"""A quiet console. What OpenMMLab logs and Python warns about goes to the log file alone."""

import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from typing import Any
from uuid import uuid4

from mmengine.logging import MMLogger, print_log

_HOSTS = ("mmengine.", "mmcv.", "mmdet.", "mmseg.")


def quiet_logger(name: str, **options: Any) -> MMLogger:
    """A new logger, which becomes mmengine's current one."""
    logger = MMLogger.get_instance(unique(name), **options)
    console = logger.handlers[0]
    console.setFormatter(logging.Formatter())
    console.addFilter(_is_for_the_user)
    console.addFilter(lambda record: not getattr(record, "file_only", False))
    return logger


def unique(name: str) -> str:
    """mmengine keeps loggers, hubs and visualizers by name, and would hand a second run the first's."""
    return f"{name}_{uuid4().hex[:6]}"


def warn(message: str) -> None:
    print_log(f"Warning: {message}", "current", logging.WARNING)


def log_to_file(message: str, level: int = logging.INFO) -> None:
    MMLogger.get_current_instance().log(level, message, extra={"file_only": True})


@contextmanager
def muted() -> Iterator[None]:
    """Sends even our own messages, bar warnings, and whatever is printed to the log file."""
    console = MMLogger.get_current_instance().handlers[0]
    level = console.level
    console.setLevel(max(level, logging.WARNING))
    try:
        with redirect_stdout(StringIO()) as printed:
            yield
    finally:
        console.setLevel(level)
    if text := printed.getvalue():
        log_to_file(text)


@contextmanager
def unfiltered() -> Iterator[None]:
    """Shows the hosts' messages too."""
    console = MMLogger.get_current_instance().handlers[0]
    console.removeFilter(_is_for_the_user)
    try:
        yield
    finally:
        console.addFilter(_is_for_the_user)


@contextmanager
def warnings_logged() -> Iterator[None]:
    def log(message: Warning | str, category: type, file: str, line: int, *unused: Any) -> None:
        log_to_file(warnings.formatwarning(message, category, file, line, line="").strip(), logging.WARNING)

    with warnings.catch_warnings():
        warnings.showwarning = log  # type: ignore[assignment]
        yield


def _is_for_the_user(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.ERROR:
        return True
    # Records name print_log as their origin, so look further up for who spoke.
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    speaker = next(name for name in modules if not name.startswith(("logging", "mmengine.logging")))
    return not speaker.startswith(_HOSTS)
