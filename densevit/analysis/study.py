"""Runs the chosen analyses on several models."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from densevit.analysis.attention import attention_maps
from densevit.analysis.catalogue import ANALYSES
from densevit.analysis.cka import CKA
from densevit.analysis.common import NotApplicable, Result
from densevit.analysis.corruptions import Corrupted
from densevit.analysis.features import FeatureExtractor
from densevit.analysis.fit import fit_and_error
from densevit.analysis.fourier import Fourier
from densevit.analysis.hessian import hessian_spectrum
from densevit.analysis.landscape import loss_landscape
from densevit.analysis.lesions import lesions
from densevit.analysis.noise import noise_robustness
from densevit.analysis.subject import Subject
from densevit.analysis.trajectory import checkpoints_beside, trajectory
from densevit.analysis.variance import Variance
from densevit.console import Progress, printable, say

STAND_IN = "The test images stand in, under the training augmentation."
METERS: dict[str, Callable[[], Any]] = {"fourier": Fourier, "variance": Variance, "cka": CKA}


@dataclass
class Study:
    """`results` go by analysis and then by model. One that does not apply holds only `skipped`: why."""

    subjects: Sequence[Subject]
    batches: int = 8
    points: int = 21
    weight_decay: float | None = None
    whole_branches: bool = False
    noise_strength: float = 0.7
    corruptions: Mapping[str, Any] = field(default_factory=dict)
    results: dict[str, dict[str, Result]] = field(default_factory=lambda: defaultdict(dict))

    def run(self, names: Collection[str]) -> None:
        """If it is cut short, `results` holds what was finished."""
        if metered := [name for name in METERS if name in names]:
            self._features(metered)
        for name in ANALYSES:
            for subject in self.subjects if name in names and name not in METERS else []:
                if not ANALYSES[name].quick:
                    say(f"{name}: {printable(subject.name)}")
                with self._skipping(subject, name):
                    self.results[name][subject.name] = self._analyse(name, subject)

    def skipped(self) -> list[str]:
        """The analyses that did not apply to some model."""
        return [
            name for name, found in self.results.items() if any("skipped" in one for one in found.values())
        ]

    def _features(self, names: Sequence[str]) -> None:
        """One pass for all meters. The models go in step, so that CKA can compare them batch by batch."""
        passes: list[_Pass] = []
        for subject in self.subjects:
            with self._skipping(subject, *names):
                meters = {name: METERS[name]() for name in names}
                passes.append(
                    _Pass(subject, FeatureExtractor(subject.model), subject.feature_groups(), meters)
                )
                if "cka" in names and len(passes) > 1 and passes[-1].files() == passes[0].files():
                    meters["cka"].reference = passes[0].meters["cka"]
        for step in Progress(range(max((len(each.groups) for each in passes), default=0)), "feature batch"):
            for subject, extractor, groups, meters in passes:
                if step < len(groups):
                    extractor.feed(subject.squares(groups[step]), list(meters.values()))
        for subject, extractor, _, meters in passes:
            for name, meter in meters.items():
                with self._skipping(subject, name):
                    result = meter.result(extractor.described())
                    if name == "cka" and meter.reference:
                        against = meter.result(result["units"], passes[0].extractor.described())
                        result["against"] = dict(model=passes[0].subject.name, matrix=against["matrix"])
                    self.results[name][subject.name] = result

    def _analyse(self, name: str, subject: Subject) -> Result:
        model = subject.model
        match name:
            case "attention":
                return attention_maps(model, [subject.squares(subject.feature_groups()[0])])
            case "fit":
                return self._fit(subject)
            case "trajectory":
                return trajectory(model, checkpoints_beside(subject.weights))
            case "lesions":
                return lesions(model, subject.score, self.whole_branches)
            case "noise":
                return noise_robustness(model, subject.score, self.noise_strength, seed=subject.seed)
        batches = subject.training_batches(self.batches)
        decay = subject.weight_decay if self.weight_decay is None else self.weight_decay
        if name == "hessian":
            result = hessian_spectrum(model, subject.loss, Progress(batches, "Hessian batch"), decay)
        else:
            result = loss_landscape(model, subject.loss, batches, decay, self.points, subject.seed)
        problem = subject.training_set[1]
        return dict(result, note=f"{problem} {STAND_IN}" if problem else "")

    def _fit(self, subject: Subject) -> Result:
        batches, corrupted = subject.fitted_batches(), {}
        for name, (pixels, labels) in [] if subject.task.dense else self.corruptions.items():
            if labels.max() >= subject.model.num_classes:
                raise NotApplicable("The corrupted images have more classes than the model.")
            dataset = Corrupted(pixels, labels, subject.test_set.pipeline)
            corrupted[name] = partial(subject.score, dataset=dataset)
        return fit_and_error(subject.model, subject.fitted_loss, batches, subject.score, len, corrupted)

    @contextmanager
    def _skipping(self, subject: Subject, *names: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as reason:
            for name in names:
                self.results[name][subject.name] = dict(skipped=str(reason))


class _Pass(NamedTuple):
    subject: Subject
    extractor: FeatureExtractor
    groups: list[list[int]]
    meters: dict[str, Any]

    def files(self) -> list[list[str]]:
        return [[self.subject.test_set.get_data_info(n)["img_path"] for n in group] for group in self.groups]
