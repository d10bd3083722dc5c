"""Run the GPU tests, then measure densevit's speed targets beside their peers.

It needs no data, weights or network. Each row is saved as it finishes, and speed.md and speed.json hold
every row saved in the folder so far, so a long run can be made in parts.
"""

from argparse import ArgumentParser, Namespace

from densevit.cli._measuring import add_measuring, setting_from
from densevit.files import writable_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a name, its first words, or a pattern with *")
    parser.add_argument("--list", action="store_true", help="show the rows and their targets")
    parser.add_argument(
        "--against",
        action="append",
        default=[],
        metavar="CONFIG",
        help="the authors' MPViT-S under stock UperNet or Mask R-CNN; repeat it to give both",
    )
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that the rows run")
    add_measuring(parser, "work_dirs/speed")


def run(args: Namespace) -> None:
    from densevit.benchmark.speed.catalogue import select
    from densevit.benchmark.speed.peers import read_peers
    from densevit.benchmark.speed.report import listing
    from densevit.benchmark.speed.running import run_rows

    if args.list:
        print(listing(select(args.rows or ["*"])))
        return
    setting = setting_from(args, args.small)
    rows = select(args.rows, setting.on_gpu)
    run_rows(rows, setting, read_peers(args.against), writable_folder(args.out))
