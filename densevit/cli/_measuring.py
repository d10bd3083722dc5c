"""What `benchmark` and `speed` share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from densevit.api import switches
from densevit.cli._options import add_acceleration, add_device, prepare_device

if TYPE_CHECKING:
    from densevit.benchmark.setting import Setting


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_measuring(parser: ArgumentParser, out: str) -> None:
    add_device(parser)
    add_acceleration(parser)
    parser.add_argument("--repeats", type=positive, metavar="N", help="timed calls (default: GPU 20, CPU 3)")
    parser.add_argument("--out", metavar="DIR", default=out, help=f"for the results (default: {out})")


def setting_from(args: Namespace, small: bool = False) -> "Setting":
    from densevit.benchmark.setting import Setting
    from densevit.engine.hardware.device import choose_precision

    device = prepare_device(args)
    precision = choose_precision(args.precision, device, training=True)
    compilation, backend = switches(args.compile, args.backend, args.eager)
    compilation = "off" if compilation == "auto" and device.type == "cpu" else compilation
    return Setting(device, precision, compilation, backend, args.repeats, small)
