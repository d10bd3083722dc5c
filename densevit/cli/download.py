"""Download ADE20K or COCO from its makers, and unpack it.

Run it again after an interruption: finished parts are kept.
"""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", choices=["ade20k", "coco"], type=str.lower)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: data/ade or data/coco, where the configs look"
    )


def run(args: Namespace) -> None:
    from densevit.data.download import DOWNLOADS, download

    chosen = DOWNLOADS[args.name]
    folder = (args.out or Path(chosen.folder)).expanduser()
    print(chosen.terms)
    download(chosen.archives, folder)
    hint = f" Give train and test --data-root {shlex.quote(str(folder))}" if args.out else ""
    print(f"The data is in {folder}.{hint}")
