"""Train a model.

`densevit train segmentation --data-root DIR` and `densevit train detection --data-root DIR` go from a
folder to a model, its scores and a report, with no config to write.

Checks the data, keeps the recipe's total batch on any number of GPUs, and leaves checkpoints, best.pth
and curves.png in the work folder. SIGTERM and Ctrl-C save first.
"""

from argparse import ArgumentParser, Namespace

from densevit import api
from densevit.cli._options import WEIGHTS_HELP, add_config, add_fitting, add_run, arguments, prepare_device


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_run(parser)
    parser.add_argument(
        "--minutes",
        type=float,
        metavar="M",
        help="fit the run into this time, start-up and validation included",
    )
    parser.add_argument(
        "--pretrained",
        metavar="WEIGHTS|imagenet|distil|none",
        help=f"start from this backbone or whole model ({WEIGHTS_HELP}), from the published weights, "
        "with DINOv2 as a teacher, or from scratch; the teacher stands in for weights that are gone; "
        "backbone:WEIGHTS takes only a model's backbone",
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="continue from the work folder's newest checkpoint, if it has one, or from this one",
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate to the batch, in place of keeping the recipe's total batch",
    )
    parser.add_argument("--tensorboard", action="store_true", help="also log to TensorBoard")
    add_fitting(parser.add_argument_group("with the configs segmentation and detection"))


def run(args: Namespace) -> None:
    from densevit.configure.loading import find_config

    find_config(args.config)
    prepare_device(args)
    api.train(**arguments(args))
