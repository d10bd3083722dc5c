"""Write a model or a backbone as ONNX, checked against torch. `predict` and `test` take the file as a MODEL.

The graph takes `images`: float32 RGB from 0 to 255, batch x 3 x height x width. With --data-root,
an fp32 file is also scored on the validation data.
"""

from argparse import ArgumentParser, Namespace

from densevit import api
from densevit.cli._options import add_data, add_model, arguments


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
    parser.add_argument(
        "--precision",
        choices=["fp32", "fp16", "int8"],
        default="fp32",
        help="fp16 and int8 are written only if they keep the score on the validation data",
    )
    parser.add_argument("--backbone-only", action="store_true", help="export the config's backbone alone")
    add_data(parser)


def run(args: Namespace) -> None:
    api.export(**arguments(args))
