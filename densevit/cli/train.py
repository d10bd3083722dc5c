"""Train a model.

Checks the data, keeps the recipe's total batch on any number of GPUs, and leaves checkpoints, best.pth
and curves.png in the work folder. SIGTERM and Ctrl-C save first.
"""

from argparse import ArgumentParser, Namespace

from densevit.cli._options import WEIGHTS_HELP, add_run, prepare_device, run_config_from


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--pretrained",
        metavar="WEIGHTS|none",
        help=f"start from this backbone or whole model ({WEIGHTS_HELP}), from imagenet, or from scratch",
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="continue from the work folder's newest checkpoint, or from this one",
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate to the batch, in place of keeping the recipe's total batch",
    )
    parser.add_argument("--tensorboard", action="store_true", help="also log to TensorBoard")


def run(args: Namespace) -> None:
    from densevit.configure.overrides import add_tensorboard, set_pretrained

    config = run_config_from(args)
    if args.pretrained:
        set_pretrained(config, args.pretrained)
    if args.resume:
        config.resume = args.resume
    if args.auto_scale_lr:
        config.merge_from_dict({"auto_scale_lr.enable": True})
    if args.tensorboard:
        add_tensorboard(config)
    prepare_device(args)

    from densevit.engine.runs import train
    from densevit.ops import backend

    with backend.using(args.backend):
        train(config, args.device, args.precision, args.compile)
