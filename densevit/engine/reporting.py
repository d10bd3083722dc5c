"""From a test run to report.html."""

import os
from collections.abc import Mapping
from pathlib import Path

from mmengine.dist import all_gather_object, get_world_size, is_main_process
from PIL import Image

from densevit.checkpoints.format import class_names, score_threshold
from densevit.configure.parts import image_kind_of, test_set_of
from densevit.configure.splits import tested_split
from densevit.console import say
from densevit.data.findings import listing
from densevit.data.image_kind import ImageKind, as_picture
from densevit.data.images import read_image
from densevit.engine.evaluation import Evaluation
from densevit.errors import UserError
from densevit.evaluation.report import Comparison, Heading, write_report
from densevit.evaluation.review import PICTURE_SIDE, Example, Reviewer
from densevit.tasks import task_of
from densevit.trained import TrainedModel
from densevit.trained.naming import find_naming


class Reporter:
    """Make it before the loop runs, so that the metric keeps what the report shows."""

    def __init__(self, trained: TrainedModel, name: str, loop: Evaluation) -> None:
        self.trained, self.name, self.task = trained, name, task_of(trained.config)
        self.root = os.path.abspath(test_set_of(trained.config).get("data_root") or "")
        split, count = tested_split(trained.config), len(loop.dataloader.dataset)
        self.data = f"the {split} split: {count:,} image{'s' * (count != 1)} in {self.root}"
        if loop.every > 1:
            scored = sum(map(len, list(loop.dataloader.batch_sampler)[:: loop.every])) * get_world_size()
            self.data = f"{scored:,} images of {self.data}"
        self.metric = next(
            (each for each in loop.evaluator.metrics if isinstance(each, Reviewer)), Reviewer()
        )
        self.naming = find_naming(
            trained.config, trained.model, dict(trained.meta, dataset_meta=loop.evaluator.dataset_meta)
        )
        self.worst = self.metric.begin_review(self.naming.threshold)

    def check_order(self) -> None:
        """For weights that name no classes, whose order only their mistakes show. Every process must call."""
        review = None if class_names(self.trained.meta) else self.metric.review
        if pairs := all_gather_object(review.confusion.permutation() if review else [])[0]:
            raise UserError(
                f"{self.name} names no classes, and was evidently trained on them in another order: it takes "
                f"{listing([f'{true!r} for {predicted!r}' for true, predicted in pairs], 12)}. List the data "
                "set's classes in the order of its training, and a segmentor's class_values likewise."
            )

    def write(self, scores: Mapping[str, float], path: Path) -> None:
        """Every process must call this."""
        examples, review, threshold = self.worst.gather(), self.metric.review, self.metric.threshold
        if not is_main_process():
            return
        headline = {title: score for title, score in self.task.headline(scores).items() if score >= 0}
        is_stored = threshold == score_threshold(self.trained.meta)
        heading = Heading(self.name, self.data, headline, scores, threshold, is_stored)
        write_report(path, heading, review, [*map(self._compare, examples)])
        if review and threshold is not None:
            origin = "stored" if is_stored else "default"
            say(f"At the {origin} threshold of {threshold:g}, {review.confusion.summary()}.")

    def _compare(self, example: Example) -> Comparison:
        name, pixels = str(example.path or "").removeprefix(os.path.join(self.root, "")), example.pixels
        if pixels is None:
            try:
                pixels = read_image(example.path or "", ImageKind.of(image_kind_of(self.trained.config)))
            except UserError as error:  # a host's pipeline may read what we do not
                return Comparison(name, f"{example.note} It cannot be shown: {error}", {})
        picture = Image.fromarray(as_picture(pixels)[..., ::-1])
        picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        return Comparison(name, example.note, self.task.compare(picture, example, self.naming))
