"""Write a backbone, UperNet or DETR as ONNX, checked against torch in ONNX Runtime.

The graph takes `images`: float32 RGB from 0 to 255, batch x 3 x height x width.
"""

from argparse import ArgumentParser, Namespace

from densevit import api
from densevit.cli._options import add_cfg_options, add_model, arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, "; or a backbone, such as swin_tiny")
    parser.add_argument("--out", metavar="FILE", help="a new file (default: the weights' name with .onnx)")
    parser.add_argument(
        "--size",
        type=int,
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="fix the input to one image of this size",
    )
    parser.add_argument("--backbone-only", action="store_true", help="export the config's backbone alone")
    add_cfg_options(parser)


def run(args: Namespace) -> None:
    api.export(**arguments(args))
