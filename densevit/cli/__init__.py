"""The `densevit` command.

Each public module here is one command: its docstring is the help, `add_arguments` declares its flags,
and `run` calls the package. Only `run` may import torch, so that `--help` answers at once. Where it
can, `run` reads the config before that, so that a slip in its name is reported at once too.
"""

import argparse
import atexit
import gc
import io
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from densevit import __version__
from densevit.errors import UserError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="densevit", description="Vision transformers for dense prediction.")
    parser.add_argument("--version", action="version", version=f"densevit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = import_module(f"{__name__}.{found.name}")
            summary = (module.__doc__ or "").partition("\n")[0]
            command = commands.add_parser(found.name, help=summary, description=module.__doc__)
            module.add_arguments(command)
            command.set_defaults(run=module.run, parser=command)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    args, rest = build_parser().parse_known_args(argv)
    if rest:  # argparse misses an optional positional argument that comes after a flag
        args = args.parser.parse_intermixed_args(argv[1:])
    # The libraries' imports make a million objects that never become garbage. Full collections would search
    # them several times on the way, and again at the exit.
    gc.set_threshold(*gc.get_threshold()[:2], 300)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may not fit the output's encoding
    try:
        args.run(args)
    except UserError as error:
        sys.exit(f"error: {error}")
    except ImportError as error:  # OpenCV without libGL, say
        sys.exit(f"error: A library does not import: {error}. `densevit doctor` names the cure.")
    except KeyboardInterrupt:
        sys.exit(130)
