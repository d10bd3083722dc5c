"""The conditions that both sides of a comparison share."""

import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch

from densevit.engine.logs import quiet_logger
from densevit.ops import backend


@dataclass(frozen=True)
class Setting:
    device: torch.device
    precision: str = "fp32"
    compile: str = "off"  # ours alone, as in `train`
    backend: str = "auto"
    repeats: int | None = None
    small: bool = False  # tiny inputs and heads, to check that everything runs

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def timed_calls(self) -> int:
        return self.repeats or (1 if self.small else 20 if self.on_gpu else 3)

    @property
    def compiler(self) -> str:
        """A small run on a CPU traces what it would compile, and generates no code."""
        return "eager" if self.small and not self.on_gpu else "inductor"

    @property
    def eager(self) -> "Setting":
        return replace(self, compile="off", backend="torch" if self.backend == "auto" else self.backend)

    def describe(self) -> dict[str, Any]:
        processor = f"{platform.machine()} CPU, {torch.get_num_threads()} of {os.cpu_count()} threads"
        return {
            "device": torch.cuda.get_device_name(self.device) if self.on_gpu else processor,
            "precision": self.precision,
            "compile": self.compile,
            "backend": self.backend,
            "small": self.small,
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "mmengine", "mmdet", "mmsegmentation")},
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Selects the backend and cuDNN's tuner, and keeps the hosts' notices out of the table."""
        logger = quiet_logger("benchmark")
        logger.setLevel("WARNING")
        previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with backend.using(self.backend), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            logger.setLevel("INFO")
            torch.backends.cudnn.benchmark = previous
