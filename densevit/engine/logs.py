"""A run's logger. What OpenMMLab logs and Python warns about goes to the log file, bar its hooks' words."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any
from uuid import uuid4

from mmengine.logging import MMLogger

from densevit.console import log_to_file, quiet, warn

_HOSTS = filter(None, map(find_spec, ["mmengine", "mmcv", "mmdet", "mmseg"]))
_HOST_FOLDERS = tuple(f"{Path(str(host.origin)).parent}{os.sep}" for host in _HOSTS)


def quiet_logger(name: str, **options: Any) -> MMLogger:
    """A new logger, which becomes mmengine's current one."""
    logger = MMLogger.get_instance(unique(name), **options)
    console = logger.handlers[0]
    console.setFormatter(logging.Formatter())
    console.addFilter(_is_for_the_user)
    return logger


def unique(name: str) -> str:
    """mmengine keeps loggers, hubs and visualizers by name, and would hand a second run the first's."""
    return f"{name}_{uuid4().hex[:6]}"


@contextmanager
def muted() -> Iterator[None]:
    """Sends our own messages, bar warnings, and whatever is printed to the log file."""
    with quiet(), redirect_stdout(StringIO()) as printed:
        yield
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
        if Path(file).name == "early_stopping_hook.py":  # its metric is absent, so it would never stop
            return warn(str(message))
        log_to_file(warnings.formatwarning(message, category, file, line, line="").strip(), logging.WARNING)

    with warnings.catch_warnings():
        warnings.showwarning = log  # type: ignore[assignment]
        yield


def _is_for_the_user(record: logging.LogRecord) -> bool:
    is_from_a_hook = Path(record.pathname).parent.name == "hooks"
    return record.levelno >= logging.ERROR or is_from_a_hook or not record.pathname.startswith(_HOST_FOLDERS)
