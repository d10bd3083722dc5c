"""Fits the hooks of mmengine, mmdet and mmseg to our loops."""

from typing import Any

from mmengine import Config, hooks

from densevit.console import warn
from densevit.errors import UserError

# The loops do the work of these default hooks, and read their settings.
_REPLACED = dict(
    timer=hooks.IterTimerHook,
    logger=hooks.LoggerHook,
    checkpoint=hooks.CheckpointHook,
    sampler_seed=hooks.DistSamplerSeedHook,
)
_REMEDIES = {
    hooks.CheckpointHook: "Give its settings in default_hooks.checkpoint",
    hooks.LoggerHook: "Give its interval in default_hooks.logger",
    hooks.PrepareTTAHook: "Remove it, and use `densevit test --tta`",
}
# These ask for the training loop even before a test.
TRAINING_ONLY = (hooks.EarlyStoppingHook, hooks.ProfilerHook, hooks.NPUProfilerHook)
_KEPT_SCALARS = 1000


class RuntimeInfoHook(hooks.RuntimeInfoHook):
    """Gives the message hub the latest values that the host has. This step's would wait for the GPU."""

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        super().after_train_iter(runner, batch_idx, data_batch, runner.train_loop.monitor.latest)
        for history in runner.message_hub.log_scalars.values():
            history.max_length = _KEPT_SCALARS  # each update copies the whole past


def default_hooks(config: Config) -> dict[str, Any]:
    """The config's, less those that the loops replace."""
    given = dict(config.get("default_hooks") or {})
    for key, stock in _REPLACED.items():
        kind = (given.get(key) or {}).get("type", stock)
        if kind is not stock and str(kind).rpartition(".")[2] != stock.__name__:
            warn(f"densevit does the work of default_hooks.{key} itself, so {kind} does not run.")
    if given.get("runtime_info") in (None, dict(type="RuntimeInfoHook")):
        given["runtime_info"] = RuntimeInfoHook()
    return given | dict.fromkeys(_REPLACED)


def refuse_rivals(registered: list[hooks.Hook]) -> None:
    """A second saver, for one, would write over the run's checkpoints."""
    for hook in registered:
        for kind, remedy in _REMEDIES.items():
            if isinstance(hook, kind):
                raise UserError(
                    f"densevit does the work of {type(hook).__name__} itself. {remedy}, or run this config "
                    "with mmengine's own Runner."
                )
