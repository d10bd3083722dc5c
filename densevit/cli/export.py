"""Write a backbone, UperNet or DETR as ONNX, checked against torch in ONNX Runtime.

The graph takes `images`: float32 RGB from 0 to 255, batch x 3 x height x width.
"""

import json
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from densevit.cli._options import CONFIG_HELP, WEIGHTS_HELP, add_cfg_options
from densevit.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"{CONFIG_HELP}; or a backbone, such as swin_tiny")
    parser.add_argument("weights", metavar="WEIGHTS", help=WEIGHTS_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new .onnx file")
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
    path = args.out.expanduser()
    if not all(find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript")):
        raise UserError("Export needs three more packages. Run `pip install onnx onnxruntime onnxscript`.")
    if path.exists():
        raise UserError(f"{path} exists. Delete it, or give --out another file's name.")
    if args.size and not all(32 <= side <= 8192 for side in args.size):
        raise UserError("--size takes a height and a width from 32 to 8192.")

    from densevit.engine.logs import quiet_logger, warnings_logged
    from densevit.inference.export import export
    from densevit.inference.export_loading import load_network

    quiet_logger("densevit")
    with warnings_logged():
        network, classes, usual_size = load_network(
            args.config, args.weights, args.cfg_options, args.backbone_only
        )
    metadata = {"input": "float32 RGB from 0 to 255, batch x 3 x height x width"}
    if classes:
        metadata["classes"] = json.dumps(list(classes))
    print("Exporting and checking, which can take a few minutes.", flush=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        result = export(network, path, metadata, args.size or usual_size, fixed=bool(args.size))
    except OSError as error:
        raise UserError(f"Could not write {path}: {error}. Give --out another place.") from error

    sizes = ", ".join(f"{height}x{width}" for _, height, width in result.checked)
    if result.not_free:
        print(f"This model does not export with free sizes: {result.not_free}. --size chooses the fixed one.")
    takes = "any batch, height and width" if len(result.checked) > 1 else f"one image of fixed size, {sizes}"
    print(f"Wrote {path}. It takes {takes}, and gives {', '.join(network.outputs)}.")
    print(
        f"ONNX Runtime is within {result.difference:.1e} of torch, relative to the largest value, at {sizes}."
    )
