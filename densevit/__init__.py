"""Vision transformers for dense prediction, as OpenMMLab components.

Importing the package loads neither torch nor a task library. It only arranges for mmcv's compiled
operations to be supplied where they are absent.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from densevit import mmcv_ops
from densevit.api import Training, check, export, init, test, train
from densevit.errors import UserError

if TYPE_CHECKING:
    from densevit.inference.predictor import Predictor
    from densevit.models.backbones import create_backbone
    from densevit.tasks.classification import TopClasses
    from densevit.tasks.detection import Detections
    from densevit.tasks.segmentation import Segmentation

__version__ = "0.1.0"
__all__ = [
    "Detections", "Predictor", "Segmentation", "TopClasses", "Training", "UserError",
    "check", "create_backbone", "export", "init", "test", "train",
]  # fmt: skip

_LAZY = {
    "Predictor": "inference.predictor",
    "create_backbone": "models.backbones",
    "TopClasses": "tasks.classification",
    "Detections": "tasks.detection",
    "Segmentation": "tasks.segmentation",
}

mmcv_ops.install()
if "mmengine.runner" in sys.modules:  # as in the hosts' tools; otherwise our first model does this
    import_module("densevit.checkpoints.scheme")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"densevit.{_LAZY[name]}"), name)
    if name[0].isupper():
        for registry in import_module("densevit.registry").PUBLIC:
            if (component := registry.own(name)) is not None:
                return component
    raise AttributeError(f"module 'densevit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
