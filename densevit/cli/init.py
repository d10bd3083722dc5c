"""Write a config that stands alone, for another backbone or for your own data."""

from argparse import ArgumentParser, Namespace

from densevit import api
from densevit.cli._options import CONFIG_HELP, add_cfg_options, arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"the config to start from: {CONFIG_HELP}")
    parser.add_argument("--backbone", metavar="NAME", help="such as mpvit_small, swin_tiny or pvtv2_b2")
    parser.add_argument("--data-root", metavar="DIR", help="a folder of labelled images, as it was published")
    for flag, example in (("images", "{split}/images/{id}.jpg"), ("labels", "{split}/masks/{id}_mask.png")):
        parser.add_argument(
            f"--{flag}",
            nargs="+",
            action="extend",
            metavar="PATTERN",
            help=f"where the {flag} are in DIR, such as '{example}' (default: found)",
        )
    parser.add_argument(
        "--format", help="masks, instances, coco, yolo, voc, labelme, via or results (default: by content)"
    )
    parser.add_argument(
        "--splits", metavar="PATTERN", help="the lists of each split's images, such as 'fold1/{split}.txt'"
    )
    parser.add_argument("--out", metavar="FILE", required=True, help="the new config, such as my.py")
    add_cfg_options(parser)


def run(args: Namespace) -> None:
    api.init(**arguments(args))
