"""Work that runs in a process of its own."""

import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from densevit.benchmark.measurement import Figures
from densevit.benchmark.speed.row import NotRun, Trial


def run_child(command: Sequence[str], folder: Path | None = None) -> str:
    """Returns the last line of the output. A failure carries all of it."""
    child = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    last = child.stdout.strip().rpartition("\n")[2]
    if child.returncode:
        raise ChildProcessError(f"{last}\n{child.stdout}")
    return last


def gpu_tests(trial: Trial) -> Figures:
    checkout = Path(__file__).parents[3]
    if not trial.setting.on_gpu:
        raise NotRun("needs a CUDA device")
    if not (checkout / "tests" / "conftest.py").is_file() or not find_spec("pytest"):
        raise NotRun("needs a checkout of densevit, and pytest")
    summary = run_child([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], checkout)
    return {"work": "pytest -m gpu", "note": summary, "sides": {}}
