"""Score a model on its test set or another split, and show its mistakes.

Runs in fp32 unless told otherwise, so that scores compare with published ones, and writes metrics.json
and report.html in the work folder.
"""

from argparse import ArgumentParser, Namespace

from densevit import api
from densevit.cli._options import add_model, add_run, arguments, prepare_device


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_run(parser)
    parser.add_argument(
        "--split",
        choices=["train", "val", "test"],
        help="the data to score (default: the test split, or val if there is none)",
    )
    parser.add_argument(
        "--tta", action="store_true", help="average over the config's tta_pipeline, or a detector's flips"
    )
    parser.add_argument(
        "--confusion-matrix",
        action="store_true",
        help="also write confusion.png and confusion.csv",
    )


def run(args: Namespace) -> None:
    prepare_device(args)
    api.test(**arguments(args))
