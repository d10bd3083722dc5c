"""Tries each layer of the stack, in a process of its own: a broken binary can take its process down."""

import gc
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module

from densevit.mmcv_ops import is_compiled

_MARK = "densevit probe: "  # sets our lines apart from whatever the libraries print


@dataclass
class Outcome:
    """What the probes found, by name. They stop at a failure, since later ones build on earlier ones."""

    facts: dict[str, str] = field(default_factory=dict)
    failed: str | None = None
    error: str = ""


def _device() -> str:
    import torch

    if not torch.cuda.is_available():
        build = f"built for CUDA {torch.version.cuda}, but sees no GPU" if torch.version.cuda else "CPU-only"
        return f"CPU (torch is {build})"
    torch.ones(2, device="cuda").sum().item()  # fails where torch has no kernels for this card
    cards = ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    return f"{cards} (CUDA {torch.version.cuda})"


def _run_nms(nms: Callable[..., object]) -> None:
    import torch

    boxes = torch.tensor([[0.0, 0, 1, 1]], device="cuda" if torch.cuda.is_available() else "cpu")
    nms(boxes, boxes.new_ones(1), 0.5)


def _mmcv_ops() -> str:
    _run_nms(import_module("mmcv.ops").nms)
    if is_compiled():
        return "compiled, from mmcv itself"
    supplied = import_module("densevit.mmcv_ops.extension").SUPPLIED
    names = dict.fromkeys(name.split("_forward")[0].split("_backward")[0] for name in supplied)
    return f"supplied by densevit: {', '.join(names)}"


def _fast_paths() -> str:
    from densevit.engine.acceleration.verdicts import describe_kept, folder

    tried = "".join(f"\n  {line}" for line in describe_kept())
    return f"verdicts are kept in {folder()}; delete that to try again{tried}" if tried else "none tried yet"


PROBES: dict[str, Callable[[], object]] = {
    "torch": lambda: import_module("torch"),
    "device": _device,
    "torchvision": lambda: _run_nms(import_module("torchvision.ops").nms),
    "opencv": lambda: import_module("cv2").imread,
    "mmengine": lambda: import_module("mmengine.runner"),
    "mmcv": lambda: import_module("mmcv.transforms"),
    "mmcv ops": _mmcv_ops,
    "mmdet": lambda: [import_module(f"mmdet.{part}") for part in ("models", "datasets")],
    "mmseg": lambda: [import_module(f"mmseg.{part}") for part in ("models", "datasets")],
    "fast paths": _fast_paths,
}


def probe() -> Outcome:
    child = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, errors="replace")
    lines = (line.partition(_MARK)[2] for line in child.stdout.splitlines())
    answers = dict(json.loads(line) for line in lines if line)
    facts = {name: fact for name, fact in answers.items() if fact and name in PROBES}
    failed = next((name for name in PROBES if name not in answers), None)
    crash = f"Python crashed with status {child.returncode}. {child.stderr.strip()[-300:]}"
    return Outcome(facts, failed, answers.get("error", crash) if failed else "")


def _answer(name: str, text: str) -> None:
    print(_MARK + json.dumps([name, text]), flush=True)


if __name__ == "__main__":
    gc.disable()  # the imports leave little garbage, and searching for it takes a quarter of the time
    try:
        for name, attempt in PROBES.items():
            fact = attempt()
            _answer(name, fact if isinstance(fact, str) else "")
    except Exception as error:  # a broken library can raise anything on import
        _answer("error", f"{type(error).__name__}: {error}")
    gc.freeze()  # likewise at the exit
