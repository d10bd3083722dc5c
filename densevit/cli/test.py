"""Score weights on a config's test set.

Runs in fp32 unless told otherwise, so that scores compare with published ones, and writes metrics.json
in the work folder.
"""

from argparse import ArgumentParser, Namespace

from densevit.cli._options import WEIGHTS_HELP, add_run, prepare_device, run_config_from


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("weights", metavar="WEIGHTS", help=WEIGHTS_HELP)
    parser.add_argument("--tta", action="store_true", help="average over scales and flips")
    parser.add_argument(
        "--confusion-matrix",
        action="store_true",
        help="also write confusion.png and confusion.csv",
    )


def run(args: Namespace) -> None:
    from densevit.configure.overrides import add_confusion_matrix
    from densevit.tasks import task_of

    config = run_config_from(args)
    if args.tta:
        task_of(config).set_tta(config)
    if args.confusion_matrix:
        add_confusion_matrix(config)
    prepare_device(args)

    from densevit.engine.runs import test
    from densevit.ops import backend

    with backend.using(args.backend):
        test(config, args.weights, args.device, args.precision, args.compile)
