"""When a run saves, and which checkpoint is its best. Reads the config's `default_hooks.checkpoint`."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from math import isfinite
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from densevit.checkpoints.format import write_checkpoint
from densevit.checkpoints.reading import State, read_checkpoint
from densevit.configure.parts import as_list
from densevit.console import say, warn
from densevit.engine.training.history import headline
from densevit.engine.training.state import TrainState
from densevit.engine.work_folder import WorkFolder
from densevit.errors import UserError, unknown_name

# However long the config's interval, a kill loses no more seconds of work than this.
LONGEST_UNSAVED = 30 * 60
_READ = {"type", "by_epoch", "interval", "max_keep_ckpts", "save_best", "rule", "less_keys", "greater_keys"}
_ELSEWHERE = ("out_dir", "backend_args", "file_client_args")
_LESS = ("loss", "nll", "error", "rmse", "_rel", "log10", "silog")  # in the names of metrics to be lowered


class Saver:
    """`snapshot(resumable)` gives a checkpoint's content. Only rank 0 writes, bar a `rescue`."""

    def __init__(
        self,
        state: TrainState,
        folder: WorkFolder,
        options: Mapping[str, Any],
        snapshot: Callable[[bool], dict[str, Any]],
        usual_metrics: Iterable[str],
    ) -> None:
        self.state, self.folder, self.snapshot, self.usual_metrics = state, folder, snapshot, usual_metrics
        self.by_epoch = state.by_epoch and options.get("by_epoch", True)
        # mmengine's default, by epoch, means never in a run that counts iterations.
        self.interval = (
            options.get("interval", -1) if self.by_epoch or not options.get("by_epoch", True) else -1
        )
        self.keep = options.get("max_keep_ckpts", -1)
        self.metrics = as_list(options.get("save_best") or "auto")
        self.rules = as_list(options.get("rule")) or [None]
        self.saved_at, self.saved_iter = time.monotonic(), state.iter
        self.last: Path | None = None
        self.less, self.greater = (as_list(options.get(key)) for key in ("less_keys", "greater_keys"))
        if key := next(filter(options.get, _ELSEWHERE), None):
            raise UserError(
                f"Checkpoints go to the work folder. Remove the checkpoint hook's {key}, and give --work-dir."
            )
        if ignored := sorted(options.keys() - {*_READ, *_ELSEWHERE}):
            warn(f"These keys of default_hooks.checkpoint have no effect: {', '.join(ignored)}.")

    def after_step(self, needed: bool) -> None:
        """Saves on schedule. If `needed` or overdue, saves an interim checkpoint, which the next replaces."""
        state = self.state
        count, inside = divmod(state.iter, state.epoch_length) if self.by_epoch else (state.iter, 0)
        is_due = self.interval > 0 and (
            count % self.interval == 0 if self.by_epoch else state.has_reached(self.interval)
        )
        if not inside and (state.iter == state.max_iters or is_due):
            self.save(f"{'epoch' if self.by_epoch else 'iter'}_{count}.pth")
        elif needed or time.monotonic() - self.saved_at > LONGEST_UNSAVED:
            self.save(f"interim_iter_{state.iter}.pth")

    def rescue(self) -> None:
        """Saves from this process, whatever its rank: the others are already waiting in the next step."""
        if self.saved_iter < self.state.iter:
            self.save(f"interim_iter_{self.state.iter}.pth", any_rank=True)

    def save(self, name: str, any_rank: bool = False) -> None:
        self.last, self.saved_at, self.saved_iter = self.folder.path / name, time.monotonic(), self.state.iter
        if any_rank or is_main_process():
            with self.folder.saving:
                self.state.history.write(self.folder.path)
                self.folder.save(self.snapshot(True), name, self.keep)

    def keep_best(self, scores: dict[str, float]) -> bool:
        """Writes best.pth for the first metric of `save_best`, and best_<metric>.pth for any other.

        Returns whether this process wrote best.pth.
        """
        is_best = False
        if not is_main_process() or not scores:
            return is_best
        for number, wanted in enumerate(self.metrics):
            metric = _find_metric(wanted, scores, self.usual_metrics)
            if not _is_score(metric, scores[metric]):
                warn(
                    f"The validation data gives no {metric}, so no checkpoint is the best. Check its labels."
                )
                continue
            rule = self.rules[number % len(self.rules)] or self._rule_for(metric)
            sign = 1 if rule == "greater" else -1
            path = self.folder.path / (f"best_{metric.replace('/', '_')}.pth" if number else "best.pth")
            # The file itself is the record: a resumed run may repeat steps that came after its checkpoint.
            record = read_checkpoint(path)["meta"].get("scores", {}).get(metric) if path.exists() else None
            if record is None or not _is_score(metric, record) or sign * scores[metric] > sign * record:
                checkpoint = self.snapshot(False)
                checkpoint["meta"]["scores"] = scores
                write_checkpoint(checkpoint, path)
                say(f"The best {metric} so far: saved {path}")
                is_best |= number == 0
        return is_best

    def _rule_for(self, metric: str) -> str:
        is_less = any(key in metric for key in (*self.less, *_LESS))
        return "less" if is_less and not any(key in metric for key in self.greater) else "greater"

    def rescore_best(self, fingerprint: str, score: Callable[[State], dict[str, float]]) -> None:
        """A record from other validation data, or from unknown data, is no measure for this run's scores."""
        for path in self.folder.best():
            checkpoint = read_checkpoint(path)
            meta = checkpoint["meta"]
            if meta.setdefault("fingerprints", {}).get("val") != fingerprint:
                meta["scores"], meta["fingerprints"]["val"] = score(checkpoint["state_dict"]), fingerprint
                if is_main_process():
                    write_checkpoint(checkpoint, path)
                say(f"On this run's validation data, {path.name} has {headline(meta['scores'])}")


def _find_metric(wanted: str, scores: Mapping[str, float], usual: Iterable[str]) -> str:
    """The full name, which may have a prefix such as coco/."""
    for short in usual if wanted == "auto" else [wanted]:
        for name in scores:
            if short in (name, name.rpartition("/")[2]):
                return name
    if wanted != "auto":
        raise unknown_name("metric in save_best", wanted, scores)
    return next(iter(scores))


def _is_score(metric: str, value: float) -> bool:
    """COCO's protocol gives -1, and mmseg's NaN, where there is nothing to score."""
    return isfinite(value) and not (value == -1 and re.search("A[PR]", metric))
