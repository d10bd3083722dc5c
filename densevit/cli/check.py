"""Check a config's data without training: class counts, problems, and a sheet of samples."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from densevit.cli._options import add_config, config_from


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out",
        "--work-dir",
        metavar="DIR",
        type=Path,
        help="for samples.png and problems.txt (default: work_dirs/<config name>/check)",
    )


def run(args: Namespace) -> None:
    config = config_from(args)

    from densevit.adapt.data_report import report_data

    report_data(config, args.out or Path("work_dirs", Path(config.filename).stem, "check"))
