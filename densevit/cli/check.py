"""Check a config's data without training: class counts, problems, and a sheet of samples."""

from argparse import ArgumentParser, Namespace

from densevit import api
from densevit.cli._options import add_config, add_data, arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_data(parser)
    parser.add_argument(
        "--out",
        "--work-dir",
        metavar="DIR",
        help="for summary.json, samples.png and problems.txt (default: work_dirs/<config name>/check)",
    )


def run(args: Namespace) -> None:
    api.check(**arguments(args))
