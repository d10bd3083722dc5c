"""Write a config that stands alone, for another backbone or for your own data."""

from argparse import ArgumentParser, Namespace

from densevit import api
from densevit.cli._options import CONFIG_HELP, add_cfg_options, add_fitting, arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"the config to start from: {CONFIG_HELP}")
    parser.add_argument("--data-root", metavar="DIR", help="a folder of labelled images, as it was published")
    add_fitting(parser)
    parser.add_argument("--out", metavar="FILE", required=True, help="the new config, such as my.py")
    add_cfg_options(parser)


def run(args: Namespace) -> None:
    api.init(**arguments(args))
