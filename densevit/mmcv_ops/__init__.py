"""Supplies `mmcv._ext`, mmcv's compiled operations, where the real one is absent."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType


class ExtensionFinder(MetaPathFinder, Loader):
    """Stands last on `sys.meta_path`, so a compiled extension is always found before it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin="densevit") if name == "mmcv._ext" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = import_module("densevit.mmcv_ops.extension").operation


def is_compiled() -> bool:
    """Whether mmcv has its own extension. Its RoIAlign reads any map as NCHW in memory, and says nothing."""
    mmcv = find_spec("mmcv")
    return bool(mmcv and PathFinder.find_spec("mmcv._ext", mmcv.submodule_search_locations))


def install() -> None:
    sys.meta_path.append(ExtensionFinder())
