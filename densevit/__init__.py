"""Vision transformers for dense prediction, as OpenMMLab components.

Importing the package loads neither torch nor a task library. It only arranges for mmcv's compiled
operations to be supplied where they are absent.
"""

from importlib import import_module
from typing import Any

from densevit import mmcv_ops

__version__ = "0.1.0"

_LAZY = {
    "create_backbone": "densevit.models.backbones",
    "Predictor": "densevit.inference.predictor",
}

mmcv_ops.install()


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name[0].isupper():
        for registry in import_module("densevit.registry").PUBLIC:
            if (component := registry.own(name)) is not None:
                return component
    raise AttributeError(f"module 'densevit' has no attribute {name!r}")
