"""Builds the model that stands for an exported file."""

from collections.abc import Sequence
from copy import deepcopy
from importlib import import_module
from typing import Any

from mmengine import Config
from mmengine.registry import MODELS

from densevit.checkpoints.normalisation import adopt_normalisation
from densevit.errors import UserError
from densevit.models.build import building, scope_of
from densevit.runtimes.file import ExportedFile
from densevit.tasks import task_of


def exported_model(config: Config, file: ExportedFile, changes: Sequence[str] = ()) -> Any:
    """`changes` are the words of `reconcile`. Only settings that act outside the graph may differ."""
    task, config = task_of(config), deepcopy(config)
    kind = import_module(f"densevit.tasks.{task.name}.exported").ExportedModel
    if not set(kind.outputs) <= set(file.outputs):
        raise UserError(
            f"{file.path} gives {', '.join(file.outputs)}, so it is not a whole model for {task}. "
            "Export one, without --backbone-only."
        )
    for line in changes:
        key = line.partition(" ")[0]
        if key.startswith("model.") and key.rpartition(".")[2] not in kind.settings:
            raise UserError(f"{line} That is built into its graph: give the change to `densevit export`.")
    averaging = config.model if "module" in config.model else None  # for test-time augmentation
    config.model = config.model.get("module", config.model)
    with building("model"), scope_of(config):
        model = kind(file, config, config.model.get("data_preprocessor") or config.get("data_preprocessor"))
        if averaging:
            model = MODELS.build(dict(averaging, module=model))
    adopt_normalisation(model, file.path, dict(meta=file.meta))
    return model.eval()
