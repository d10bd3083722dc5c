"""All that depends on what a model predicts. `base.Task` is the contract, and each task is a package here."""

from importlib import import_module

from mmengine import Config

from densevit.tasks.base import Task

# By a config's default_scope. A task is imported when it is first needed, since its host is slow to import.
_PACKAGES = {"mmseg": "segmentation", "mmdet": "detection"}


def task_of(config: Config) -> Task:
    return import_module(f"{__name__}.{_PACKAGES.get(config.get('default_scope'), 'classification')}").TASK
