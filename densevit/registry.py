"""Our child registries, in the scope `densevit`.

mmengine hides errors raised while it imports this module, so nothing here may fail.
"""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

from mmengine import registry as root


class LazyRegistry(root.Registry):
    """Imports its packages in order, and only as far as a name requires.

    A backbone therefore never loads a task library, and a new file in a package needs no other edit.
    """

    def __init__(self, parent: root.Registry, *packages: str) -> None:
        super().__init__(parent.name, parent=parent, scope="densevit")
        self.packages = [f"densevit.{package}" for package in packages]

    def own(self, name: str) -> type | None:
        """Our component of this name, if there is one."""
        for package in self.packages:
            if name in self.module_dict:
                break
            import_package(package)
        return self.module_dict.get(name)

    def get(self, key: str) -> type | None:
        return self.own(key.removeprefix("densevit.")) or super().get(key)


def import_package(name: str) -> None:
    """Imports every module of a package, which registers their components."""
    for module in pkgutil.iter_modules(import_module(name).__path__, f"{name}."):
        import_module(module.name)


# A detector has no use for mmseg, whose models import mmdet's wherever that is installed.
_DETECTORS = ["models.detr", "models.rfdetr", "models.detection"] if find_spec("mmdet") else []
MODELS = LazyRegistry(
    root.MODELS,
    "models.backbones",
    "models.necks",
    "models.classification",
    *_DETECTORS,
    "models.segmentation",
)
TASK_UTILS = LazyRegistry(root.TASK_UTILS, "models.detr", "models.detection")
METRICS = LazyRegistry(root.METRICS, "evaluation")
DATASETS = LazyRegistry(root.DATASETS, "data")
TRANSFORMS = LazyRegistry(root.TRANSFORMS, "data", "data.augmentation")
DATA_SAMPLERS = LazyRegistry(root.DATA_SAMPLERS, "data")
HOOKS = LazyRegistry(root.HOOKS, "engine")
OPTIM_WRAPPER_CONSTRUCTORS = LazyRegistry(root.OPTIM_WRAPPER_CONSTRUCTORS, "engine")

# Their components are also attributes of the package, such as densevit.MPViT.
PUBLIC = (MODELS, TASK_UTILS, METRICS)
