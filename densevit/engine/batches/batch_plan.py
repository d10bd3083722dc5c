"""Keeps a recipe's total batch on any number of processes."""

from dataclasses import dataclass, replace

from mmengine import Config

from densevit.errors import require_count, unknown_name


@dataclass(frozen=True)
class BatchPlan:
    """An optimiser step: each of `processes` runs `passes` forward and backward passes of `size` images."""

    size: int
    passes: int
    processes: int

    @property
    def total(self) -> int:
        return self.size * self.passes * self.processes

    def enlargements(self) -> list["BatchPlan"]:
        """The same total in each number of passes that divides this one's, the fewest first."""
        counts = (n for n in range(1, self.passes + 1) if self.passes % n == 0)
        return [replace(self, size=self.size * self.passes // n, passes=n) for n in counts]

    def __str__(self) -> str:
        parts = [f"{self.size} at a time"]
        if self.passes > 1:
            parts.append(f"{self.passes} accumulated passes")
        if self.processes > 1:
            parts.append(f"{self.processes} processes")
        return f"{self.total} images a step" + (f" ({' x '.join(parts)})" if len(parts) > 1 else "")


def recipe_total(config: Config) -> int | None:
    """The total batch to keep. None if the config has none, or makes up its batch in another way."""
    scaling = config.get("auto_scale_lr") or {}
    if scaling.get("enable") or "accumulative_counts" in config.optim_wrapper:
        return None
    return scaling.get("base_batch_size")


def iterations_per_step(config: Config) -> int:
    """mmengine's schedules count each of the `accumulative_counts`. Ours say that they count steps."""
    if (unit := config.get("schedule_unit", "pass")) not in ("pass", "step"):
        raise unknown_name("schedule_unit", unit, ("pass", "step"))
    return config.optim_wrapper.get("accumulative_counts", 1) if unit == "pass" else 1


def plan_batch(config: Config, processes: int) -> BatchPlan:
    size = require_count("train_dataloader.batch_size", config.train_dataloader.get("batch_size", 1))
    total = recipe_total(config)
    if total is None:
        passes = config.optim_wrapper.get("accumulative_counts", 1)
        return BatchPlan(size, require_count("optim_wrapper.accumulative_counts", passes), processes)
    total = require_count("auto_scale_lr.base_batch_size", total)
    share = max(1, round(total / processes))
    if total % processes == 0 or size > share:  # batch_size is the most that one pass takes
        size = max(n for n in range(1, min(size, share) + 1) if share % n == 0)
    return BatchPlan(size, max(1, round(total / (size * processes))), processes)
