"""What the user asks of a fitted recipe."""

from collections.abc import Collection
from dataclasses import dataclass

from mmengine import Config

from densevit.errors import UserError, require_count, unknown_name
from densevit.models.build import model_class
from densevit.tasks import task_of
from densevit.tasks.base import Recipe

SWITCHES = ("none", "no-mirror", "rotate")
SIZES = range(32, 16385)


@dataclass(frozen=True)
class Wishes:
    """`size` is the longer side to which images are resized, and `augment` holds some of `SWITCHES`."""

    size: int | None = None
    epochs: int | None = None
    augment: Collection[str] = ()
    on_gpu: bool = True
    is_timed: bool = False  # `train --minutes` will set the length
    own_pipelines: bool = False  # the user has just set their sizes

    def __post_init__(self) -> None:
        if self.size is not None and require_count("--size", self.size) not in SIZES:
            raise UserError(f"--size is the images' longer side, from {SIZES[0]} to {SIZES[-1]:,} pixels.")
        if self.epochs is not None:
            require_count("--epochs", self.epochs)
        for switch in self.augment:
            if switch not in SWITCHES:
                raise unknown_name("--augment switch", switch, SWITCHES)
        if "none" in self.augment and "rotate" in self.augment:
            raise UserError("--augment takes none or rotate, not both.")


def recipe_of(config: Config, on_gpu: bool = True) -> Recipe:
    """The task's, with what the model's class states in `recipe` and `cpu_recipe`."""
    kind = model_class(config, config.model)
    stated = getattr(kind, "recipe", {}) | ({} if on_gpu else getattr(kind, "cpu_recipe", {}))
    return task_of(config).recipe._replace(**stated)
