"""Writes report.html and metrics.json for best.pth, from the validations that a run does anyway."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import all_gather_object, is_main_process

from densevit.checkpoints.format import score_threshold
from densevit.configure.splits import choose_split
from densevit.console import quiet
from densevit.engine.evaluation import Evaluation
from densevit.engine.reporting import Reporter
from densevit.files import write_json
from densevit.trained import TrainedModel


class BestReport:
    def __init__(self, config: Config, model: Any, validation: Evaluation) -> None:
        self.folder, self.validation = Path(config.work_dir), validation
        self.trained = TrainedModel(deepcopy(config), model, {})
        choose_split(self.trained.config, "val")

    def begin(self) -> None:
        """Comes before each validation."""
        self.trained.meta = {}
        self.reporter = Reporter(self.trained, str(self.folder / "best.pth"), self.validation)
        self.reporter.metric.threshold = None  # this validation chooses it

    def end(self, scores: Mapping[str, float], is_best: bool) -> None:
        """Only the main process knows `is_best`, and all must call this."""
        if any(all_gather_object(is_best)):
            self.trained.meta = dict(scores=scores)
            self.reporter.metric.threshold = score_threshold(self.trained.meta)
            with quiet():
                self.reporter.write(scores, self.folder / "report.html")
            if is_main_process():
                write_json(self.folder / "metrics.json", scores)
